"""Stateful layers shared by several tests."""

import multigrad as mg
import keras
import numpy as np
from keras import ops

register = keras.saving.register_keras_serializable("tests")


@register
class Total(mg.StatefulLayer):
    def initial_state(self, input_shape):
        return ops.zeros(input_shape[1:])

    def step(self, state, x):
        return state + x, state + x


@register
class Counter(mg.StatefulLayer):
    def initial_state(self, input_shape):
        return {"calls": 0, "rows": 0.0}

    def step(self, state, x):
        rows = state["rows"] + ops.sum(ops.ones(ops.shape(x)[:1], "float32"))
        return x + state["rows"], {"rows": rows, "calls": state["calls"] + 1}


@register
class Affine(mg.StatefulLayer):
    """y = w·state + x, and y becomes the state, which starts at random unless `start` is given."""

    def __init__(self, w=3.0, start=None, **kwargs):
        super().__init__(**kwargs)
        self.first_w, self.start = w, start

    def build(self, input_shape):
        self.w = self.add_weight(shape=(), initializer=keras.initializers.Constant(self.first_w))

    def initial_state(self, input_shape):
        if self.start is None:
            return np.random.default_rng().normal(size=input_shape[1:])
        return ops.full(input_shape[1:], self.start)

    def step(self, state, x):
        y = self.w * state + x
        return y, y
