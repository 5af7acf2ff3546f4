"""What a model does in `fit`, it does in `fit_full_batch` too, or it is refused."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_layers import Total
from support import BACKEND, close, numpy

X = np.float32([[1], [2], [3]])
SGD, Listener = keras.optimizers.SGD, keras.callbacks.LambdaCallback


class Scale(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = self.add_weight((1,), "ones", name="w")

    def call(self, x):
        return self.function(x, self.w)


def compiled_model(*layers, optimizer=None):
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(optimizer or mg.optimizers.LBFGS(), "mse")
    return model


def cubed(x, w):
    return x * w * w * w


def in_remat(x, w):
    return keras.remat(lambda x: cubed(x, w))(x)


def test_a_weight_inside_remat_is_right_or_refused():
    model = compiled_model(Scale(in_remat))
    if BACKEND == "jax":
        mg.fit_full_batch(model, X, 8 * X, verbose=0)
        return close(model.weights[0], [2], 1e-4)
    with pytest.raises(RuntimeError, match=r"fit_full_batch can't .*/w' inside `keras.remat`"):
        mg.fit_full_batch(model, X, 8 * X, verbose=0)
    close(model.weights[0], [1])


def test_a_weight_passed_into_remat_is_right():
    model = compiled_model(Scale(lambda x, w: keras.remat(cubed)(x, w.value)))
    mg.fit_full_batch(model, X, 8 * X, verbose=0)
    close(model.weights[0], [2], 1e-4)


def test_a_custom_gradient_that_reads_a_weight_is_refused():
    def reads_late(x, w):
        @ops.custom_gradient
        def identity(y):
            return (
                y * 1,
                lambda *args, upstream=None: (args[0] if upstream is None else upstream) * w,
            )

        return identity(x * w)

    model = compiled_model(Scale(reads_late))
    # JAX traces that backward with the forward, and fails by itself, as it does in `fit`.
    message = "unexpected tracer" if BACKEND == "jax" else r"gradient reads the weight '.*/w'"
    with pytest.raises((TypeError, ValueError), match=message):
        mg.fit_full_batch(model, X, 8 * X, verbose=0)
    close(model.weights[0], [1])


def line(optimizer=None, *after, **kwargs):
    """w·x, from w = 1. On `X` and `c * X`, the gradient is 28/3·(w - c)."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **kwargs)
    return compiled_model(dense, *after, optimizer=optimizer)


def test_a_frozen_weight_inside_remat_is_right():
    frozen = Scale(in_remat)
    frozen.w.assign([2])
    frozen.trainable = False
    mg.fit_full_batch(model := line(None, frozen), X, 16 * X, verbose=0)
    close(model.weights[0], [[2]], 1e-4)


def test_a_layer_of_the_engine_s_own_is_right_or_refused():
    if BACKEND == "torch":
        import torch

        model = compiled_model(keras.layers.TorchModuleWrapper(torch.nn.Linear(1, 1), name="own"))
        with pytest.raises(NotImplementedError, match="'own', a torch module"):
            mg.fit_full_batch(model, X, X)
        return
    if BACKEND == "jax":
        layer = keras.layers.JaxLayer(lambda params, inputs: params * inputs, params=ops.ones(1))
    else:
        import tensorflow as tf

        layer = Scale(tf.multiply)
    close(mg.fit_full_batch(compiled_model(layer), X, 2 * X, verbose=0).x[0], [2], 1e-4)


@pytest.mark.parametrize("target", [0.001, 100])
def test_float16_gradients_neither_vanish_nor_overflow(target):
    keras.config.set_dtype_policy("mixed_float16")
    width, x = 1000, np.ones((100, 1))
    dense = keras.layers.Dense(width, use_bias=False, kernel_initializer="zeros")
    model = compiled_model(dense, optimizer=SGD(width / 2))  # One step solves it.
    mg.fit_full_batch(model, x, np.full((100, width), target), max_iterations=1, tolerance=0)
    close(numpy(model.weights[0]) / target, np.ones((1, width)), 2e-3)


def test_a_schedule_acts_on_time():
    rates = [0.1, 0.05, 0.02]
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: rates[epoch])
    model = line(SGD(1e-3))
    mg.fit_full_batch(model, X, 0 * X, max_iterations=3, callbacks=[schedule], verbose=0)
    close(model.weights[0], [[np.prod(1 - 28 / 3 * np.array(rates))]])


def test_a_stock_optimizer_carries_on_as_in_fit():
    halves, fitted = (line(keras.optimizers.Adam(0.05)) for _ in range(2))
    for _ in range(2):
        mg.fit_full_batch(halves, X, 3 * X, max_iterations=3, verbose=0)
    fitted.fit(X, 3 * X, epochs=6, verbose=0)
    assert int(halves.optimizer.iterations) == 6
    close(halves.weights[0], numpy(fitted.weights[0]))


def test_the_result_meets_the_constraints():
    model = line(SGD(0.1), kernel_constraint=keras.constraints.MaxNorm(0.5))
    mg.fit_full_batch(model, X, X, max_iterations=3, verbose=0)
    close(model.weights[0], [[0.5]])


def test_weights_set_as_training_begins_are_the_start():
    model = line()
    load = Listener(on_train_begin=lambda _: model.set_weights([np.float32([[3]])]))
    close(mg.fit_full_batch(model, X, X, callbacks=[load], verbose=0).history[0], 4 * 14 / 3)


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_epoch_end"])
@pytest.mark.parametrize("index", [0, 1])
def test_a_callback_that_changes_the_problem_is_refused(hook, index):
    frozen = Scale(cubed)
    frozen.trainable = False
    weight = (model := line(None, frozen)).weights[index]
    meddle = Listener(**{hook: lambda *_: weight.assign(weight * 2)})
    with pytest.raises(ValueError, match=f"A callback changed '{weight.path}'"):
        mg.fit_full_batch(model, X, 2 * X, callbacks=[meddle], verbose=0)


def test_a_callback_may_evaluate_a_stateful_model():
    model = line(None, Total(streams=3))
    validate = Listener(on_epoch_end=lambda *_: model.evaluate(X, X, verbose=0))
    mg.fit_full_batch(model, X, 2 * X, callbacks=[validate], verbose=0)
    close(model.weights[0], [[2]], 1e-4)


def test_a_variable_outside_the_model_is_read_at_each_call():
    model, factor = line(), keras.Variable(0.0, trainable=False)
    model.compile(model.optimizer, lambda y, predicted: (factor * y - predicted) ** 2)
    for value in (2, 3):
        factor.assign(value)
        close(mg.fit_full_batch(model, X, X, verbose=0).x[0], [[value]], 1e-4)


class OwnStep(keras.Sequential):
    def train_step(self, *args):
        return super().train_step(*args)


class PenaltyInTraining(keras.Layer):
    def call(self, x, training=False):
        if training:
            self.add_loss(ops.sum(x * x))
        return x


def own_step():
    model = OwnStep([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (own_step, "would not run the `train_step` of OwnStep"),
        (lambda: line(SGD(use_ema=True)), "`use_ema`"),
        (
            lambda: compiled_model(keras.layers.SpectralNormalization(keras.layers.Dense(1))),
            "assigns to its trainable weight",
        ),
        (
            lambda: line(None, PenaltyInTraining(), keras.layers.Dropout(0.1)),
            "adds a loss only in training",
        ),
    ],
)
def test_what_it_would_ignore_is_refused(make, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        mg.fit_full_batch(make(), X, X, batch_size=2)
