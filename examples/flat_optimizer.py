"""Trains LeNet with an optimizer that sees one vector x and one gradient g, then with Shor's."""

import argparse

import multigrad as mg
import keras
import numpy as np
from digits import load_digits


class Polyak(mg.FlatOptimizer):
    """Steps to where the linearized loss would reach zero, with momentum and a cap on the length."""

    host = True  # x, g and the state are NumPy arrays, and Python control flow works.

    def __init__(self, longest=0.3, momentum=0.5, **kwargs):
        super().__init__(**kwargs)
        self.longest, self.momentum = longest, momentum

    def initial_state(self, x):
        return {"velocity": np.zeros_like(x)}

    def step(self, state, x, g, loss):
        norm = np.linalg.norm(g)
        if norm == 0:
            return x, state
        length = min(loss / norm, self.longest)
        velocity = self.momentum * state["velocity"] - length * g / norm
        return x + velocity, {"velocity": velocity}


def lenet():
    start = mg.random.Initializer("glorot_uniform", seed=keras.random.SeedGenerator(0))
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Conv2D(6, 5, activation="tanh", kernel_initializer=start),
            keras.layers.AveragePooling2D(2),
            keras.layers.Conv2D(16, 5, activation="tanh", kernel_initializer=start),
            keras.layers.AveragePooling2D(2),
            keras.layers.Flatten(),
            keras.layers.Dense(120, "tanh", kernel_initializer=start),
            keras.layers.Dense(84, "tanh", kernel_initializer=start),
            keras.layers.Dense(10, kernel_initializer=start),
        ]
    )


def as_images(x):
    if x.shape[1] == 64:  # Enlarge 8×8 digits to the size of MNIST's.
        x = np.pad(
            np.kron(x.reshape(-1, 8, 8), np.ones((3, 3), "float32")), [(0, 0), (2, 2), (2, 2)]
        )
    return x.reshape(-1, 28, 28, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", action="store_true", help="download and use full MNIST")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--rows", type=int, help="train on only so many")
    args = parser.parse_args()

    (x, y), (x_test, y_test) = load_digits(mnist=args.mnist)
    x, y = x[: args.rows], y[: args.rows]
    # A dense B would take 7.9 GB here. Its last 50 factors take 9 MB.
    for optimizer in (Polyak(), mg.optimizers.RAlgorithm(memory=50, learning_rate=0.3)):
        model = lenet()
        print(f"LeNet has {model.count_params():,} weights")
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(
            optimizer, loss, metrics=["accuracy"], jit_compile=optimizer.supports_jit and "auto"
        )
        model.fit(as_images(x), y, batch_size=96, epochs=args.epochs, shuffle=False, verbose=2)
        _, accuracy = model.evaluate(as_images(x_test), y_test, verbose=0)
        mg.testing.record(type(optimizer).__name__, model.weights)
        print(f"{type(optimizer).__name__}, test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
