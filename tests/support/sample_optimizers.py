"""Flat optimizers shared by several tests."""

import multigrad as mg
import keras
from keras import ops

register = keras.saving.register_keras_serializable("tests")


@register
class Momentum(mg.FlatOptimizer):
    def __init__(self, learning_rate=0.1, momentum=0.9, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.momentum = momentum

    def initial_state(self, x):
        return {"v": 0 * x}

    def step(self, state, x, g, learning_rate):
        v = self.momentum * state["v"] - learning_rate * g
        return x + v, {"v": v}


@register
class HostMomentum(Momentum):
    host = True


@register
class Adam(mg.FlatOptimizer):
    def initial_state(self, x):
        return ops.zeros_like(x), ops.zeros_like(x)

    def step(self, state, x, g, iteration, learning_rate):
        m, v = 0.75 * state[0] + 0.25 * g, 0.875 * state[1] + 0.125 * g * g
        t = ops.cast(iteration + 1, x.dtype)
        return x - learning_rate * m / (1 - 0.75**t) / (ops.sqrt(v / (1 - 0.875**t)) + 2**-10), (
            m,
            v,
        )
