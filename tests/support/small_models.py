"""Compiled models whose minima are known, for the tests of the drivers and the optimizers."""

import multigrad as mg
import keras
import numpy as np
from support import numpy

_random = np.random.default_rng(0)
X = _random.normal(size=(23, 3)).astype("float32")
Y = (X @ [[1], [-2], [0.5]] + _random.normal(size=(23, 1))).astype("float32")
WEIGHTS = _random.uniform(0, 2, 23).astype("float32")
COLUMN = np.float32([[1], [2], [3]])


def linear(optimizer, *before, loss="mse", **dense_kwargs):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **dense_kwargs)
    model = keras.Sequential([keras.Input((3,)), *before, dense])
    model.compile(optimizer, loss)
    return model


def network(optimizer):
    keras.utils.set_random_seed(0)
    return linear(optimizer, keras.layers.Dense(4, "tanh"))


def flat(model):
    return np.concatenate([numpy(weight).ravel() for weight in model.trainable_weights])


def on_column(*layers, optimizer=None):
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(optimizer or mg.optimizers.LBFGS(), "mse")
    return model


def line(optimizer=None, *after, **kwargs):
    """w·x, from w = 1. On `COLUMN` and `c * COLUMN`, the gradient is 28/3·(w - c)."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **kwargs)
    return on_column(dense, *after, optimizer=optimizer)


class Scale(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = self.add_weight((1,), "ones", name="w")

    def call(self, x):
        return self.function(x, self.w)


def cubed(x, w):
    return x * w * w * w
