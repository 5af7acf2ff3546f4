"""Snapshots of the Python values that foreign code can read, to tell when one has changed.

A snapshot follows containers, attributes, and the closures and globals of the user's own functions. Of
an installed package's object it takes only the public attributes, since the rest is often bookkeeping.
"""

import argparse
import collections
import dataclasses
import functools
import inspect
import itertools
import random
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from multigrad.base.bytecode import is_installed, names_in
from multigrad.host.closures import named_by

Named = Iterable[tuple[str, Any]]
PythonValues = dict[str, Any]
"""Maps the path of each value, such as `config.scale`, to a hashable that changes when the value does."""

_PLAIN = frozenset((bool, int, float, complex, str, bytes, type(None), type(...)))
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, functools.partial)
_DEEPEST = 24
_LARGE_BYTES = 2**20


def snapshot(named: Named, *, with_generators: bool = False) -> PythonValues:
    """`with_generators` adds the state of each random generator, which other code may move too."""
    walk = _Walk(with_generators)
    for name, value in named:
        walk.add(name, value, _DEEPEST)
    return walk.found


def differences(old: PythonValues, new: PythonValues) -> list[str]:
    return [path for path in old | new if old.get(path) != new.get(path)]


def read_by(function: Any) -> Iterator[tuple[str, Any]]:
    """The values that a callable can reach without being given them."""
    if not inspect.isfunction(function):
        yield "self", function
        return
    for name, value in named_by(function):
        if inspect.ismodule(value) and not is_installed(value.__name__):
            for attribute in sorted(names_in(function.__code__).reads):
                yield f"{name}.{attribute}", vars(value).get(attribute)
        else:
            yield name, value
    for index, value in enumerate(function.__defaults__ or ()):
        yield f"defaults[{index}]", value
    yield from (function.__kwdefaults__ or {}).items()


class _Same:
    """Equal only for one object. It keeps that alive, so that no other gets its `id`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _Walk:
    def __init__(self, with_generators: bool) -> None:
        self.with_generators = with_generators
        self.found: PythonValues = {}
        self.entered: dict[int, Any] = {}

    def add(self, path: str, value: Any, depth: int, is_in_library: bool = False) -> None:
        while path in self.found:  # An option and a global may share a name.
            path += " "
        if type(value) in _PLAIN:
            self.found[path] = type(value), value
        elif isinstance(value, (np.ndarray, np.generic)):
            self.found[path] = _contents(value)
        elif isinstance(value, types.MethodType):  # It is a new object at each mention.
            self.found[path] = _Same(value.__func__)
            self.add(path, value.__self__, depth, is_in_library)
            self.add(path, value.__func__, depth)
        elif type(value) in (list, tuple) and _PLAIN.issuperset(map(type, value)):
            self.found[path] = type(value), tuple(value), tuple(map(type, value))
        else:
            is_nest = isinstance(value, (list, tuple, dict))
            self.found[path] = type(value) if is_nest else _Same(value)
            if depth and id(value) not in self.entered:
                self.entered[id(value)] = value
                is_in_library, parts = self._parts(value, is_in_library)
                for step, part in parts:
                    self.add(path + step, part, depth - 1, is_in_library)

    def _parts(self, value: Any, is_in_library: bool) -> tuple[bool, Named]:
        """Whether the value's parts belong to a library's object, and those parts."""
        if isinstance(value, (dict, collections.UserDict)):
            return is_in_library, [(f"[{key!r}]", item) for key, item in list(value.items())]
        if isinstance(value, (list, tuple, set, collections.deque)):
            return is_in_library, [(f"[{index}]", item) for index, item in enumerate(list(value))]
        if isinstance(value, _GENERATORS):
            return True, [(".state", _state_of(value))] if self.with_generators else []
        if isinstance(value, itertools.count):
            return True, [("", repr(value))]
        if isinstance(value, types.BuiltinMethodType):
            return True, [("", value.__self__)]
        if inspect.isfunction(value) and not is_installed(value.__globals__.get("__name__")):
            return False, [(f": {name}", part) for name, part in read_by(value)]
        if isinstance(value, (staticmethod, classmethod)):
            return False, [("", value.__func__)]
        if isinstance(value, type):
            is_own = not is_installed(value.__module__)
            return False, [*_dotted(vars(value)), ("", value.__bases__)] if is_own else []
        is_tensor = hasattr(type(value), "shape") and hasattr(type(value), "dtype")
        if is_tensor or inspect.ismodule(value):
            return True, []
        attributes = _attributes(value)
        is_record = isinstance(value, _RECORDS) or dataclasses.is_dataclass(value)
        if is_record or not is_installed(type(value).__module__):
            return False, [*_dotted(attributes), ("", type(value))]
        if "__wrapped__" in attributes:  # A transformed function, as from `jax.vmap`.
            return False, [("", attributes["__wrapped__"])]
        public = {name: part for name, part in attributes.items() if not name.startswith("_")}
        return True, [] if is_in_library else _dotted(public)


def _dotted(attributes: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [
        (f".{name}", value)
        for name, value in attributes.items()
        if not name.startswith("__") or name == "__call__"
    ]


def _attributes(value: Any) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, functools.partial):
        attributes |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    for name in getattr(type(value), "__slots__", ()):
        attributes[name] = getattr(value, name, None)
    return attributes


def _contents(array: np.ndarray | np.generic) -> Hashable:
    """A large array that can't be written to is not read."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    if array.nbytes > _LARGE_BYTES and not owner.flags.writeable:
        return _Same(array)
    return array.shape, array.dtype, hash(array.tobytes())


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return (
        generator.random() if isinstance(generator, random.SystemRandom) else generator.getstate()
    )
