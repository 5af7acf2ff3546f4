"""A training step through `mg.Recurrent`, against Keras's `RNN` with the same cell."""

import multigrad as mg
import keras
import numpy as np
from harness import race, report, training_steps
from keras import ops

SIZES = {"small": (16, 20, 16), "large": (64, 200, 256)}  # Rows, time steps and width.


def advance(kernel, state, x):
    return ops.tanh(ops.matmul(state, kernel) + x)


class Ours(mg.StatefulLayer):
    def build(self, input_shape):
        self.kernel = self.add_weight((input_shape[-1],) * 2)

    def initial_state(self, input_shape):
        return ops.zeros(input_shape[1:])

    def step(self, state, x):
        state = advance(self.kernel, state, x)
        return state, state


class Cell(keras.Layer):
    def __init__(self, width):
        super().__init__()
        self.state_size, self.kernel = width, self.add_weight((width, width))

    def call(self, x, states):
        state = advance(self.kernel, states[0], x)
        return state, [state]


def main():
    for size, (rows, length, width) in SIZES.items():
        x = np.random.default_rng(0).normal(size=(rows, length, width)).astype("float32")
        for is_masked in (False, True):
            contenders = {}
            for layer in (
                mg.Recurrent(Ours()),
                keras.layers.RNN(Cell(width), return_sequences=True),
            ):
                masking = [keras.layers.Masking()] * is_masked
                model = keras.Sequential([keras.Input((None, width)), *masking, layer])
                model.compile("sgd", "mse")
                contenders[layer.name] = training_steps(model, x, x)
            title = f"Recurrent, {size}{', masked' * is_masked} / Keras's RNN"
            report(title, *race(contenders, seconds=4).values(), at_most=1)


if __name__ == "__main__":
    main()
