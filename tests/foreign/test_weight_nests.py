"""An `OpLayer` whose weights start from arrays."""

import collections

import multigrad as mg
import keras
import numpy as np
import pytest
from support import close, reloaded

Pair = collections.namedtuple("Pair", "scale rest")


@mg.op(name="cases.nested affine")
def affine(x, p):
    assert p["z"]._fields == Pair._fields and type(p["z"].rest) is list and list(p) == ["z", "a"]
    return x * p["z"].scale + p["z"].rest[0] - p["a"]


def model_of(scale):
    nest = {"z": Pair(scale, [np.float32(3)]), "a": mg.Weight((), "ones")}
    return keras.Sequential([keras.Input(scale.shape), mg.OpLayer(affine, {"p": nest})])


@pytest.mark.parametrize("size", [2, 5000])
def test_a_clone_starts_from_the_first_values(size, tmp_path):
    scale, x = np.arange(size, dtype="float32"), np.ones((1, size))
    model = model_of(scale)
    model.set_weights([-each for each in model.get_weights()])
    close(keras.models.clone_model(model)(x), [scale + 2])
    loaded = reloaded(model, tmp_path)
    close(loaded(x), [-scale - 2])
    close(keras.models.clone_model(loaded)(x), [scale + 2])
    assert len(model.to_json()) < 5000
