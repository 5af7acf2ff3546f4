"""Portable dropout against Keras's own."""

import multigrad as mg
import keras
import numpy as np
from harness import race, report, training_steps


def step_with(dropout):
    hidden = keras.layers.Dense(512, "relu")
    model = keras.Sequential([keras.Input((784,)), hidden, dropout, keras.layers.Dense(10)])
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(128, 784)).astype("float32")
    return training_steps(model, x, x[:, :10])


def main():
    layers = {"ours": mg.random.Dropout(0.5, seed=0), "stock": keras.layers.Dropout(0.5)}
    seconds = race({name: step_with(layer) for name, layer in layers.items()})
    report("portable dropout, step / Keras's dropout", *seconds.values(), at_most=1.3)


if __name__ == "__main__":
    main()
