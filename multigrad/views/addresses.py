"""Finds a layer or a weight again in a model that has been saved and loaded.

Names may differ by then, and so may the order of the sublayers. An address is the way by which Keras itself
gives a layer its saved weights: through attributes, and in a container by class and count.
"""

import collections
from collections.abc import Iterator
from typing import Any

import keras
from multigrad.base.keras_internals import own_weights, saved_attributes


def by_address(model: keras.Layer) -> dict[str, Any]:
    """Each layer and weight of the model, by its address. A shared one gets the first that leads to it."""

    def walk(address: str, thing: Any) -> Iterator[tuple[str, Any]]:
        if id(thing) in seen or not isinstance(thing, (keras.Layer, list, tuple, dict)):
            return
        seen[id(thing)] = thing  # A property's list must stay alive, or its `id` is used again.
        if isinstance(thing, keras.Layer):
            yield address, thing
            yield from ((f"{address}/{i}", x) for i, x in enumerate(own_weights(thing)))
        for name, each in _children(thing):
            yield from walk(f"{address}/{name}", each)

    seen: dict[int, Any] = {}
    return dict(walk("", model))


def addresses_in(model: keras.Layer) -> dict[int, str]:
    """The inverse of `by_address`: each address, by the `id` of its layer or weight."""
    return {id(thing): address for address, thing in reversed(by_address(model).items())}


def _children(thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, keras.Layer):
        yield from saved_attributes(thing)
        return
    counts: collections.Counter[str] = collections.Counter()
    for each in thing.values() if isinstance(thing, dict) else thing:
        kind = type(each).__name__ if isinstance(each, keras.Layer) else "other"
        yield f"{kind} {counts[kind]}", each
        counts[kind] += 1
