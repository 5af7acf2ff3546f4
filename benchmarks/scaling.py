"""A training step's time and memory at ten times the layers, checkpoints, batch, weights and host rows."""

import os
import subprocess
import sys

import multigrad as mg
import keras
import numpy as np
from dense_peers import network
from harness import NO_POOL, peak_megabytes, race, report, training_steps
from optimizers import Adam


def steps_of(model, rows):
    x, y = (
        np.ones((rows, shape[1]), "float32") for shape in (model.input_shape, model.output_shape)
    )
    return training_steps(model, x, y, steps=1)


def layers(scale):
    return steps_of(network("multigrad", (128,) * (1 + 8 * scale)), 1024)


class Residual(keras.Layer):
    """Each checkpoint names the whole stack, whose Python values it must therefore watch."""

    def __init__(self, count):
        super().__init__()
        self.blocks = [keras.layers.Dense(128, "tanh") for _ in range(count)]

    def block(self, index, x):
        return x + self.blocks[index](x)

    def call(self, x):
        for index in range(len(self.blocks)):
            x = mg.checkpoint(self.block)(index, x)
        return x


def checkpoints(scale):
    model = keras.Sequential([keras.Input((128,)), Residual(8 * scale)])
    model.compile("sgd", "mse")
    return steps_of(model, 1024)


def batch(scale):
    return steps_of(network("multigrad", (784, 512, 10)), 2048 * scale)


def weights(scale, optimizer=Adam):
    model = network("multigrad", (1024, 1024 * scale, 1024))
    model.compile(optimizer(), "mse")
    return steps_of(model, 8)


def weights_with_stock_adam(scale):
    """A yardstick, since the larger step no longer fits the caches."""
    return weights(scale, keras.optimizers.Adam)


def host_rows(scale):
    activation = mg.host_op("(n)->(n)")(lambda x: np.tanh(x))
    activation.backward(lambda dy, output: dy * (1 - output**2))
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1024, activation)])
    model.compile("sgd", "mse")
    return steps_of(model, 512 * scale)


def peak_of(name, scale):
    """In a new process, where no earlier case has left memory to reuse or to free."""
    steps_of(network("multigrad", (2, 2)), 1)()  # The engine's own start-up should not count.
    return peak_megabytes(lambda: globals()[name](int(scale))())


def main():
    for case in (layers, checkpoints, batch, weights, weights_with_stock_adam, host_rows):
        title = f"ten times the {case.__name__.replace('_', ' ')}"
        seconds = race({scale: case(scale) for scale in (1, 10)}, seconds=6)
        report(f"{title}: time", seconds[10], seconds[1], at_most=12)
        commands = [[sys.executable, __file__, case.__name__, scale] for scale in ("1", "10")]
        small, large = (
            float(subprocess.check_output(x, env=os.environ | NO_POOL)) for x in commands
        )
        report(f"{title}: memory ({large:.0f} MB)", large, small, at_most=12)


if __name__ == "__main__" and sys.argv[1:]:
    print(peak_of(*sys.argv[1:]))
elif __name__ == "__main__":
    main()
