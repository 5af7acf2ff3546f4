"""A stateful layer against the same layer written by hand, and its memory."""

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, memory_growth, race, report, training_steps
from keras import ops

ROWS = 128


class Ours(mg.StatefulLayer):
    def initial_state(self, input_shape):
        return ops.zeros(input_shape[1:])

    def step(self, state, x):
        y = 0.5 * state + x
        return y, y


class HandWritten(keras.Layer):
    def build(self, input_shape):
        self.old = self.add_weight((ROWS, *input_shape[1:]), "zeros", trainable=False)

    def call(self, x):
        y = 0.5 * ops.copy(self.old) + x
        self.old.assign(ops.stop_gradient(y))
        return y


def step_with(layer):
    inputs = keras.Input((784,), batch_size=ROWS)
    model = keras.Sequential([inputs, keras.layers.Dense(512), layer, keras.layers.Dense(10)])
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(ROWS, 784)).astype("float32")
    return training_steps(model, x, x[:, :10])


def main():
    seconds = race({"ours": step_with(Ours(streams=ROWS)), "hand": step_with(HandWritten())})
    report("stateful layer, step / hand-written layer", *seconds.values(), at_most=1.05)
    growth = memory_growth(keras.Sequential([keras.Input((1024,)), Ours(streams=ROWS)]))
    print(f"{BACKEND:<11}stateful layer with 0.5 MB of state: {growth:+.1f} MB over 9,000 batches")


if __name__ == "__main__":
    main()
