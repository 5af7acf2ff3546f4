"""Walks the layers inside a layer."""

import keras


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """`root` and each layer within it, once. Keras lists sublayers publicly only for models."""
    return root._flatten_layers()
