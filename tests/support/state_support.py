"""Helpers for the tests of stateful layers."""

import keras
import numpy as np

QUIET = {"verbose": 0}


def model_of(*layers, **compile_kwargs):
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(keras.optimizers.SGD(0.0), "mse", **compile_kwargs)
    return model


def column(*values):
    return np.float32(values)[:, None]
