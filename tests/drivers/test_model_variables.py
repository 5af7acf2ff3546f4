"""`fit_full_batch` puts tensors in place of a model's variables. Code that misses them is refused."""

import multigrad as mg
import keras
import pytest
from keras import ops
from multigrad.optimizers import LBFGS
from small_models import COLUMN, Scale, X, cubed, line, on_column
from support import BACKEND, HAS_REMAT, close


@pytest.mark.slow
def test_frozen_and_unused_weights_stay_exactly():
    class Sum(keras.Model):
        def __init__(self):
            super().__init__()
            constant = keras.initializers.Constant
            self.a, self.c = self.add_weight((), "zeros"), self.add_weight((), constant(7.0))
            self.b = self.add_weight((), constant(2.0), trainable=False)

        def call(self, x):
            self.add_loss((self.a + self.b - 5) ** 2)
            return x

    for train in (
        lambda m: mg.fit_full_batch(m, X, verbose=0),
        lambda m: m.fit(X, epochs=9, verbose=0),
    ):
        model = Sum()
        model.compile(LBFGS())
        train(model)
        close(model.a, 3)
        assert (float(model.b), float(model.c)) == (2, 7)


def test_a_variable_outside_the_model_is_read_at_each_call():
    model, factor = line(), keras.Variable(0.0, trainable=False)
    model.compile(model.optimizer, lambda y, predicted: (factor * y - predicted) ** 2)
    for value in (2, 3):
        factor.assign(value)
        close(mg.fit_full_batch(model, COLUMN, COLUMN, verbose=0).x[0], [[value]], 1e-4)


def in_remat(x, w):
    return keras.remat(lambda x: cubed(x, w))(x)


def test_a_weight_inside_remat_is_right_or_refused():
    model = on_column(Scale(in_remat))
    if BACKEND == "jax" or not HAS_REMAT:
        mg.fit_full_batch(model, COLUMN, 8 * COLUMN, verbose=0)
        return close(model.weights[0], [2], 1e-4)
    with pytest.raises(RuntimeError, match=r"fit_full_batch can't .*/w' inside `keras.remat`"):
        mg.fit_full_batch(model, COLUMN, 8 * COLUMN, verbose=0)
    close(model.weights[0], [1])


def test_a_weight_passed_into_remat_is_right():
    model = on_column(Scale(lambda x, w: keras.remat(cubed)(x, w.value)))
    mg.fit_full_batch(model, COLUMN, 8 * COLUMN, verbose=0)
    close(model.weights[0], [2], 1e-4)


def test_a_frozen_weight_inside_remat_is_right():
    frozen = Scale(in_remat)
    frozen.w.assign([2])
    frozen.trainable = False
    mg.fit_full_batch(model := line(None, frozen), COLUMN, 16 * COLUMN, verbose=0)
    close(model.weights[0], [[2]], 1e-4)


def test_a_custom_gradient_that_reads_a_weight_is_refused():
    def reads_late(x, w):
        @ops.custom_gradient
        def identity(y):
            return (
                y * 1,
                lambda *args, upstream=None: (args[0] if upstream is None else upstream) * w,
            )

        return identity(x * w)

    model = on_column(Scale(reads_late))
    # JAX traces that backward with the forward, and fails by itself, as it does in `fit`.
    message = "unexpected tracer" if BACKEND == "jax" else r"gradient reads the weight '.*/w'"
    with pytest.raises((TypeError, ValueError), match=message):
        mg.fit_full_batch(model, COLUMN, 8 * COLUMN, verbose=0)
    close(model.weights[0], [1])


def test_a_layer_of_the_engine_s_own_is_right_or_refused():
    if BACKEND == "torch":
        import torch

        model = on_column(keras.layers.TorchModuleWrapper(torch.nn.Linear(1, 1), name="own"))
        with pytest.raises(NotImplementedError, match="'own', a torch module"):
            mg.fit_full_batch(model, COLUMN, COLUMN)
        return
    if BACKEND == "jax":
        layer = keras.layers.JaxLayer(lambda params, inputs: params * inputs, params=ops.ones(1))
    elif BACKEND == "mlx":
        import mlx.core as mx

        layer = Scale(lambda x, w: mx.multiply(x, w.value))
    else:
        import tensorflow as tf

        layer = Scale(tf.multiply)
    close(mg.fit_full_batch(on_column(layer), COLUMN, 2 * COLUMN, verbose=0).x[0], [2], 1e-4)
