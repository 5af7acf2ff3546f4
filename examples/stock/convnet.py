"""A convolutional net with augmentation and dropout, on handwritten digits. It is plain Keras.

multigrad compare --portable examples/stock/convnet.py
"""

import keras
import numpy as np
from keras import layers
from sklearn import datasets


def data():
    x, y = datasets.load_digits(return_X_y=True)
    return np.kron(x.reshape(-1, 8, 8) / 16, np.ones((2, 2)))[..., None], y


def model(width=16):
    net = keras.Sequential(
        [
            keras.Input((16, 16, 1)),
            layers.RandomRotation(0.03),
            layers.RandomZoom(0.1),
            layers.GaussianNoise(0.05),
            layers.Conv2D(width, 3, use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.Activation("silu"),
            layers.AveragePooling2D(2),
            layers.Conv2D(2 * width, 3, activation="silu"),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(10, "softmax"),
        ]
    )
    net.compile(
        keras.optimizers.SGD(0.02, 0.9), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return net


if __name__ == "__main__":
    model().fit(*data(), batch_size=64, epochs=3, validation_split=0.2, verbose=2)
