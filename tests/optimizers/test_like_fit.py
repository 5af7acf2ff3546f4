"""`fit_full_batch` tries points that the variables do not hold, so a backward must not read those."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from support import BACKEND, close

X = np.float32([[1], [2], [3]])


class Scale(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = self.add_weight((1,), "ones", name="w")

    def call(self, x):
        return self.function(x, self.w)


def compiled_model(*layers):
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(mg.optimizers.LBFGS(), "mse")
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
    model = compiled_model(Scale(lambda x, w: keras.remat(cubed)(x, ops.convert_to_tensor(w))))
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
