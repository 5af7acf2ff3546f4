"""A training step's time and memory at ten times the layers, checkpoints, batch, weights and host rows."""

import multigrad as mg
import keras
import numpy as np
from dense_peers import network
from harness import peak_megabytes, race, report, training_steps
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


def main():
    layers(1)()  # The engine's own start-up should not count as memory.
    for case in (layers, checkpoints, batch, weights, weights_with_stock_adam, host_rows):
        steps = {}

        def start(scale, case=case, steps=steps):
            steps[scale] = case(scale)
            steps[scale]()

        small, large = (peak_megabytes(lambda scale=scale: start(scale)) for scale in (1, 10))
        title = f"ten times the {case.__name__.replace('_', ' ')}"
        seconds = race(steps, seconds=3)
        report(f"{title}: time", seconds[10], seconds[1], at_most=12)
        report(f"{title}: memory ({large:.0f} MB)", large, small, at_most=12)


if __name__ == "__main__":
    main()
