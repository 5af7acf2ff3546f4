"""Describes the weights of an `OpLayer`: one, or a nest of them for one input."""

import collections
import dataclasses
import hashlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from multigrad.base import nests, saving
from multigrad.engine.tensors import is_float
from multigrad.variables.state import constant_initializer

_PARTS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}
_MOST_IN_CONFIG = 1024
_large_arrays: "weakref.WeakValueDictionary[str, np.ndarray]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Weight:
    """Describes a weight of an `OpLayer`.

    Args:
        shape: The weight's shape. A negative entry takes its size from that axis of the layer's first
            input, so `(-1, 4)` is a kernel with four units.
        initializer: As in `keras.Layer.add_weight`. So are `regularizer`, `constraint` and `trainable`.
    """

    shape: Sequence[int]
    initializer: Any = "glorot_uniform"
    _: dataclasses.KW_ONLY
    regularizer: Any = None
    constraint: Any = None
    trainable: bool = True

    def __post_init__(self) -> None:
        try:
            shape = tuple(size.__index__() for size in self.shape)
        except (TypeError, AttributeError):
            raise TypeError(
                f"A Weight's `shape` must be a tuple of integers, not {self.shape!r}. Use -1 for "
                "the size of the input's last axis."
            ) from None
        object.__setattr__(self, "shape", shape)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"shape": list(self.shape), "trainable": self.trainable}
        for part, module in _PARTS.items():
            value = getattr(self, part)
            if getattr(value, "__name__", None) == "<lambda>":
                config[part] = saving.encode_unsaved(value, f"A Weight's `{part}`")
            else:
                config[part] = value if isinstance(value, str | None) else module.serialize(value)
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Weight":
        rest, parts = dict(config), {}
        for part, module in _PARTS.items():
            parts[part] = value = saving.entry(rest, part, dict | str | None, "Weight")
            if isinstance(value, dict):
                is_ours = saving.is_encoded(value)
                parts[part] = (
                    saving.decode(value, f"A Weight's `{part}`") if is_ours else module.get(value)
                )
        shape = saving.entry(rest, "shape", list | tuple, "Weight")
        return cls(shape, trainable=saving.entry(rest, "trainable", object, "Weight"), **parts)


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayWeight(Weight):
    """A weight that was given as an array of first values.

    A copy of the layer is made from its config, so the config holds a small array. Of a large one it
    holds a digest, by which this process finds it for as long as a layer has it.

    Attributes:
        first: `None` if the array was not found. The weight then starts as NaN, and its layer refuses to run
            until it is loaded or set.
    """

    first: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    digest: str | None = dataclasses.field(default=None, kw_only=True)

    def get_config(self) -> dict[str, Any]:
        if self.first is None:
            first: Any = self.digest
        elif self.first.size <= _MOST_IN_CONFIG:
            first = saving.encode(self.first, "A weight's first values")
        else:
            digest = hashlib.sha256(f"{self.first.shape} {self.first.dtype}".encode())
            digest.update(self.first.data)
            first = digest.hexdigest()
            _large_arrays[first] = self.first
        return {**super().get_config(), "first": first}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ArrayWeight":
        shape = Weight.from_config(config).shape
        first = saving.entry(dict(config), "first", dict | str, "Weight")
        if isinstance(first, dict):
            return cls(shape, "zeros", first=saving.decode(first, "A weight's first values"))
        return cls(shape, "zeros", first=_large_arrays.get(first), digest=first)


def has_no_value(weight: Weight) -> bool:
    return isinstance(weight, ArrayWeight) and weight.first is None


def initializer_of(weight: Weight) -> Any:
    if not isinstance(weight, ArrayWeight):
        return weight.initializer
    return constant_initializer(np.array(np.nan) if weight.first is None else weight.first)


def described(nest: Any, who: str) -> list[Weight]:
    """Returns a `Weight` for each leaf of the nest, making an `ArrayWeight` of an array."""
    leaves, structure = nests.flatten(nest)
    found = []
    for leaf, path in zip(leaves or [nest], nests.paths(structure, "") or [""], strict=True):
        if isinstance(leaf, Weight):
            found.append(leaf)
            continue
        if isinstance(leaf, keras.Variable) or not hasattr(leaf, "__array__"):
            raise TypeError(
                f"{who}{path} is {leaf!r:.60}. Describe it with `multigrad.Weight(shape, initializer)`, or "
                "give its first value as an array. Dicts, lists and tuples may hold those."
            )
        array = np.array(leaf.detach() if hasattr(leaf, "detach") else leaf)
        if not is_float(array.dtype.name):
            raise TypeError(
                f"{who}{path} is {array.dtype}, but a weight holds floats. Pass it as an option."
            )
        first = np.asarray(array, "float64" if array.dtype == "float64" else "float32", order="C")
        found.append(ArrayWeight(array.shape, "zeros", first=first))
    return found


def config_of(structure: nests.Structure, weights: Iterator[Weight]) -> Any:
    """Returns the config of a nest of weights. That of a single weight is not wrapped."""
    if structure in (None, nests.LEAF):
        return structure and next(weights).get_config()
    kind, keys, children = structure
    config = {"items": [config_of(child, weights) for child in children], "kind": kind.__name__}
    if kind is dict:
        return config | {"keys": saving.encode(list(keys), "A key of a layer's weights")}
    if kind in (list, tuple):
        return config
    return config | {"fields": list(kind._fields)}


def weights_from(config: Any) -> Any:
    if config is None:
        return None
    if "items" not in config:
        return (ArrayWeight if "first" in config else Weight).from_config(config)
    rest = dict(config)
    items = list(map(weights_from, saving.entry(rest, "items", list | tuple, "nest of weights")))
    match saving.entry(rest, "kind", str, "nest of weights"):
        case "dict":
            keys = saving.entry(rest, "keys", list | tuple, "nest of weights")
            return dict(zip(saving.decode(keys, "A key of a layer's weights"), items, strict=True))
        case "tuple":
            return tuple(items)
        case "list":
            return items
        case name:
            fields = saving.entry(rest, "fields", list | tuple, "nest of weights")
            return (
                keras.saving.get_registered_object(name) or collections.namedtuple(name, fields)
            )(*items)
