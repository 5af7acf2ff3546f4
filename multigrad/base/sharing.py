"""Keeps a layer one layer in a copy of a model, when several wrappers hold it.

Keras marks only the second mention of such a layer, and only in a `.keras` file. So that file would not
load, and a clone or a model made from JSON would have two layers.
"""

import weakref
from typing import Any

import keras
from multigrad.base.frames import clones_so_far, loaded_so_far
from multigrad.base.keras_internals import is_in_a_graph

_KEY = "shared_object_id"  # Keras's own, so that its other mentions of the layer match ours.
_holders: dict[int, weakref.WeakSet[keras.Layer]] = {}  # By the `id` of the layer that they hold.


def hold(holder: keras.Layer, layer: keras.Layer) -> None:
    """Notes that the holder's config has the layer's in it."""
    if id(layer) not in _holders:
        _holders[id(layer)] = weakref.WeakSet()
        weakref.finalize(layer, _holders.pop, id(layer), None)
    _holders[id(layer)].add(holder)


def serialize(value: Any) -> dict[str, Any]:
    """Keras's config of the value. That of a shared layer also says which layer it is."""
    config = keras.saving.serialize_keras_object(value)
    if (holders := _holders.get(id(value))) and len(holders) + is_in_a_graph(value) > 1:
        config[_KEY] = id(value)
    return config


def deserialize(config: dict[str, Any]) -> Any:
    """The inverse of `serialize`. Each copy of a model gets one copy of a shared layer."""
    if (key := config.get(_KEY)) is None:
        return keras.saving.deserialize_keras_object(config)
    if (copies := clones_so_far()) is None:
        copies = loaded_so_far()
    else:  # While a file is loading, Keras would tie all clones to the first.
        config = {name: value for name, value in config.items() if name != _KEY}
    if key not in copies:
        copies[key] = keras.saving.deserialize_keras_object(config)
    return copies[key]
