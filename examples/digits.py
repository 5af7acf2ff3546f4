"""Handwritten digits for the examples: scikit-learn's 8×8 set, or MNIST."""

import keras
import numpy as np
from sklearn import datasets


def load_digits(mnist=False):
    """Returns `(x, y), (x_test, y_test)`, shuffled, with flat pixels between 0 and 1."""
    if mnist:
        return [
            (x.reshape(len(x), -1).astype("float32") / 255, y)
            for x, y in keras.datasets.mnist.load_data()
        ]
    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order].astype("float32") / 16, y[order]
    return (x[:1440], y[:1440]), (x[1440:], y[1440:])
