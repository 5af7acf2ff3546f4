"""State that carries from batch to batch.

First the layer `y = old + m*x + c; old = y`. Then a model that learns from long series cut into
batches, where the answer depends on what came before the cut.
"""

import argparse

import multigrad as mg
import keras
import numpy as np
from keras import ops

SERIES, LENGTH, WINDOW = 16, 200, 5


class Running(mg.StatefulLayer):
    def __init__(self, m, c, **kwargs):
        super().__init__(**kwargs)
        self.m, self.c = m, c

    def initial_state(self, input_shape):
        return ops.zeros(input_shape[1:])

    def step(self, old, x):
        y = old + self.m * x + self.c
        return y, y


class Leaky(mg.StatefulLayer):
    """Integrates a window of inputs, at a decay that it learns."""

    def build(self, input_shape):
        self.logit = self.add_weight(shape=input_shape[-1:], initializer="ones")

    def initial_state(self, input_shape):
        return ops.zeros(input_shape[-1:])

    def step(self, level, window):
        levels = []
        for x in ops.unstack(window, axis=1):
            level = ops.sigmoid(self.logit) * level + x
            levels.append(level)
        return ops.stack(levels, axis=1), level


def reservoir_levels(seed):
    """Rain, and the level of a reservoir that keeps 95% each day, one series per row of a batch."""
    rain = np.random.default_rng(seed).normal(0, 0.3, (SERIES, LENGTH, 1)).astype("float32")
    level = rain.copy()
    for day in range(1, LENGTH):
        level[:, day] += 0.95 * level[:, day - 1]
    return [np.concatenate(np.split(x, LENGTH // WINDOW, axis=1)) for x in (rain, level)]


def validation_error(reset, epochs):
    scale = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.5))
    model = keras.Sequential([keras.Input((WINDOW, 1)), Leaky(streams=SERIES), scale])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    history = model.fit(
        *reservoir_levels(seed=0),
        batch_size=SERIES,
        epochs=epochs,
        shuffle=False,  # Each row must go on from the same row of the batch before.
        validation_data=reservoir_levels(seed=1),
        callbacks=[mg.callbacks.ResetStates(reset)],
        verbose=0,
    )
    mg.testing.record(f"reset every {reset}", history.history)
    return history.history["val_loss"][-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    model = keras.Sequential([keras.Input((1,)), Running(m=2, c=1, streams=1, trainable=False)])
    outputs = model.predict(np.float32([[1], [3], [5]]), batch_size=1, verbose=0)
    print("y = old + 2x + 1 for x = 1, 3, 5:", outputs.ravel().tolist())
    print(f"State carried between batches, error: {validation_error('epoch', args.epochs):.4f}")
    print(f"State reset at each batch, error: {validation_error(1, args.epochs):.4f}")


if __name__ == "__main__":
    main()
