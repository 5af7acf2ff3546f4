"""A host function may use Keras and the engine itself."""

import pickle

import multigrad as mg
import keras
import numpy as np
from sample_host_ops import host
from support import BACKEND, close, sgd_step

X = np.random.default_rng(0).normal(size=(24, 2)).astype("float32")


def test_a_host_op_may_train_a_model_of_its_own():
    def trained_weight(x):
        inner = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
        close(sgd_step(inner, [[3]], run_eagerly=True)[0], [[3]])
        return x

    op = host("(n)->(n)", trained_weight, lambda dy: 2 * dy)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, op, False)])
    close(sgd_step(model, [[1]], run_eagerly=True)[0], [[2]])


def test_host_code_sees_numpy_and_the_engine_as_they_are():
    def function(x):
        assert pickle.dumps(np.asarray)
        if BACKEND != "tensorflow":
            return 2 * x
        import tensorflow as tf

        return tf.function(lambda x: tf.gradients(x * x, x)[0])(x).numpy()

    op = host("(n)->(n)", function, lambda dy: dy)
    close(mg.value_and_grad(op)(X[0])[0], 2 * X[0])
    close(keras.Sequential([keras.Input((2,)), mg.OpLayer(op)]).predict_on_batch(X[:1]), 2 * X[:1])
