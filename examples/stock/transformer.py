"""A transformer that predicts the next character of this project's license. It is plain Keras.

multigrad compare --portable examples/stock/transformer.py
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers

LENGTH, CHARACTERS = 32, 128


def data():
    words = (Path(__file__).parents[2] / "LICENSE").read_text("ascii").lower().split()
    text = np.frombuffer(" ".join(words).encode(), "uint8").astype("int32")
    windows = np.lib.stride_tricks.sliding_window_view(text, LENGTH + 1)[::11]
    return windows[:, :-1], windows[:, 1:]


class Positions(keras.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:], "random_normal", name="table")

    def call(self, x):
        return x + self.table


def model(width=32):
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = Positions()(layers.Embedding(CHARACTERS, width)(tokens))
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        y = layers.MultiHeadAttention(2, width // 2, use_bias=False)(y, y, use_causal_mask=True)
        x = x + layers.Dropout(0.1)(y)
        y = layers.Dense(2 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(0.1)(layers.Dense(width)(y))
    net = keras.Model(tokens, layers.Dense(CHARACTERS)(layers.LayerNormalization()(x)))
    net.compile(
        keras.optimizers.AdamW(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    return net


if __name__ == "__main__":
    model().fit(*data(), batch_size=32, epochs=3, validation_split=0.2, verbose=2)
