"""An LSTM that reads handwritten digits row by row. It is plain Keras.

multigrad compare --portable examples/stock/lstm.py
"""

import keras
from keras import layers
from sklearn import datasets


def data():
    x, y = datasets.load_digits(return_X_y=True)
    return x.reshape(-1, 8, 8) / 16, y


def model(width=32):
    net = keras.Sequential(
        [
            keras.Input((8, 8)),
            layers.LSTM(width, dropout=0.1, recurrent_dropout=0.1),
            layers.Dropout(0.2),
            layers.Dense(10, "softmax"),
        ]
    )
    net.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return net


if __name__ == "__main__":
    model().fit(*data(), batch_size=32, epochs=3, validation_split=0.2, verbose=2)
