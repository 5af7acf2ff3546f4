"""Finds the weights and layers of a model that a key stands for."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
from multigrad.base.keras_internals import own_weights, sublayers

_MOST_LISTED = 40


class Member(NamedTuple):
    """A layer or a weight of a model.

    Attributes:
        path: The names that lead to it from the model. Keras's own path depends on how it was built.
        owners: The layers along that path, from the model inwards.
    """

    path: str
    thing: Any
    owners: tuple[keras.Layer, ...]


def layers_of(model: keras.Layer) -> list[Member]:
    """The model, whose path is empty, and then each layer in it. A shared one is listed under each path."""

    def walk(member: Member) -> Iterator[Member]:
        layer = member.thing
        if layer in member.owners or isinstance(layer, keras.layers.InputLayer):
            return
        yield member
        for each in layer.layers if isinstance(layer, keras.Model) else sublayers(layer):
            yield from walk(_inside(member, each))

    return list(walk(Member("", model, ())))


def weights_of(model: keras.Layer) -> list[Member]:
    return [
        _inside(each, weight) for each in layers_of(model) for weight in own_weights(each.thing)
    ]


def _inside(owner: Member, thing: Any) -> Member:
    path = f"{owner.path}/{thing.name}" if owner.path else thing.name
    return Member(path, thing, (*owner.owners, owner.thing))


def matching(key: Any, members: Sequence[Member], argument: str) -> list[Member]:
    """The members that the key stands for. Raises if there are none, naming the `argument` that held it."""
    if isinstance(key, tuple) and key:
        return _once_each(x for each in key for x in matching(each, members, argument))
    if (isinstance(key, type) and not issubclass(key, keras.Layer)) or not _is_key(key):
        raise TypeError(
            f"`{argument}` has {key!r:.60} as a key. Use a layer, a variable, a layer class, a glob on "
            "paths, or a predicate."
        )
    if matches := _once_each(each for each in members if _matches(key, each)):
        return matches
    paths = [each.path for each in members if each.path]
    if len(paths) > _MOST_LISTED:
        half = _MOST_LISTED // 2
        paths[half:-half] = [f"... {len(paths) - _MOST_LISTED} more ..."]
    raise ValueError(
        f"`{argument}` has {label_of(key)}, which matches nothing in the model. Its paths are: "
        f"{', '.join(paths) or 'none'}."
    )


def _once_each(members: Iterable[Member]) -> list[Member]:
    found: dict[int, Member] = {}
    for member in members:
        found.setdefault(id(member.thing), member)
    return list(found.values())


def label_of(key: Any) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(map(label_of, key))})"
    if isinstance(key, keras.Variable):
        return f"the variable {key.path!r}"
    if isinstance(key, keras.Layer):
        return f"the layer {key.name!r}"
    return repr(key) if isinstance(key, str) else f"`{getattr(key, '__name__', key)}`"


def _is_key(key: Any) -> bool:
    return isinstance(key, (str, keras.Variable)) or callable(key)


def _matches(key: Any, member: Member) -> bool:
    thing = member.thing
    if key is thing:
        return True
    if not member.owners or isinstance(key, keras.Variable):  # These match only by identity.
        return False
    if isinstance(key, str):
        glob = key.removeprefix(f"{member.owners[0].name}/")
        ends = (f"*/{key}", f"/{glob}", key) if key.startswith("*") else (f"*/{key}", f"/{glob}")
        return key == thing.path or any(fnmatch.fnmatchcase(f"/{member.path}", x) for x in ends)
    if not isinstance(key, (type, keras.Layer)):
        return bool(key(thing))
    if isinstance(thing, keras.Variable):  # A layer stands for its kernels.
        is_kernel = len(thing.shape) > 1 and "bias" not in thing.name
        return is_kernel and any(_is_meant(key, owner) for owner in member.owners)
    return _is_meant(key, thing)


def _is_meant(key: Any, layer: keras.Layer) -> bool:
    return isinstance(layer, key) if isinstance(key, type) else layer is key
