"""Static values as JSON. Functions are stored by name, never as code."""

import collections
import contextlib
import inspect
import itertools
import numbers
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from multigrad.base import nests, sharing

FORMAT = 1
_TAGS = ("array", "scalar", "tuple", "dict", "function", "object", "unsaved")
_unsaved: dict[int, str] = {}  # The key of each value that could not be saved, by its id.
_numbers: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))
_kept_alive: list[Any] = []
_KERAS_MODULES = {
    "keras.activations": keras.activations,
    "keras.ops": keras.ops,
    "keras.ops.linalg": keras.ops.linalg,
    "keras.losses": keras.losses,
    "keras.metrics": keras.metrics,
}


def versioned(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, "multigrad_format": FORMAT}


def unversioned(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config` without its format number, which must not be from the future."""
    rest = dict(config)
    rest.setdefault("multigrad_format", 1)
    if (found := entry(rest, "multigrad_format", numbers.Integral, "object")) > FORMAT:
        raise ValueError(
            f"This model was saved in multigrad's format {found}, and this version reads up to "
            f"format {FORMAT}. Upgrade multigrad-keras."
        )
    return rest


def entry(config: dict[str, Any], key: str, kind: Any, owner: str) -> Any:
    """Takes an entry out of a loaded config, if it is of that kind."""
    if key not in config or not isinstance(config[key], kind):
        found = f"is {config[key]!r:.60}" if key in config else "is missing"
        raise ValueError(f"The file is damaged: the entry {key!r} of a saved {owner} {found}.")
    return config.pop(key)


def key_for_unsaved(value: Any, name: str, problem: str) -> str:
    """Warns of a value that has no name to be loaded by, and returns the key to save in its place.

    An error would come too late: Keras has already emptied the file that it is writing.
    """
    while id(value) not in _unsaved:
        # Two lambdas may not load as each other.
        _remember(value, f"{name}#{next(_numbers[name])}")
    key = _unsaved[id(value)]
    warnings.warn(
        f"{problem}. What is saved of it loads only with `custom_objects={{{key!r}: ...}}`.",
        stacklevel=2,
    )
    return key


def _remember(value: Any, key: str) -> None:
    """Gives the value that key, unless it has one, or another value has that one."""
    if id(value) not in _unsaved and key not in list(_unsaved.values()):
        _unsaved[id(value)] = key
        try:
            weakref.finalize(value, _unsaved.pop, id(value), None)
        except TypeError:
            _kept_alive.append(value)  # Or its id could pass to another value.


def is_key_for_unsaved(name: str) -> bool:
    return bool(re.search(r"#\d+$", name))


def supplied(key: str, who: str) -> Any:
    if (value := keras.saving.get_registered_object(key)) is None:
        raise ValueError(
            f"{who} had no name when it was saved. Pass it in `custom_objects={{{key!r}: ...}}`."
        )
    _remember(getattr(value, "_declaration", value), key)  # So that it is saved again alike.
    return value


def encode(value: Any, who: str) -> Any:
    """Returns a JSON value, tagged where JSON would lose the type. `who` names it in errors."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.ravel().tolist(), value.dtype.name, list(value.shape)]}
    if isinstance(value, list):
        return [encode(item, who) for item in value]
    if isinstance(value, tuple) and not nests.is_named(value):
        return {"tuple": [encode(item, who) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[encode(key, who), encode(item, who)] for key, item in value.items()]}
    if inspect.isfunction(value) and (name := _function_name(value)):
        return {"function": name}
    if hasattr(value, "get_config") and not isinstance(value, type):
        return {"object": sharing.serialize(value)}
    return encode_unsaved(value, who)


def encode_unsaved(value: Any, who: str) -> dict[str, str]:
    if inspect.isfunction(value):
        problem = (
            f"the function {value.__qualname__!r}, which has no registered name (a `def` gets one "
            "from `@keras.saving.register_keras_serializable()`)"
        )
    elif isinstance(value, keras.Variable):
        problem = f"the variable {value.path!r}, which no layer owns (a `multigrad.OpLayer` could)"
    else:
        problem = (
            f"{value!r:.80}, which is not a number, string, array, list, plain tuple, dict, "
            "registered function or object with `get_config`"
        )
    name = getattr(value, "__name__", type(value).__name__)
    return {"unsaved": key_for_unsaved(value, name, f"{who} is {problem}")}


def is_encoded(data: Any) -> bool:
    """Whether `encode` could have returned this. Only a dict without one of its tags could not."""
    return not isinstance(data, dict) or (len(data) == 1 and next(iter(data)) in _TAGS)


def decode(data: Any, who: str) -> Any:
    if isinstance(data, (list, tuple)):
        return [decode(item, who) for item in data]
    if not isinstance(data, dict):
        return data
    match list(data.items()):
        case [("array" | "scalar" as kind, [list() | tuple() as values, str(dtype), [*shape]])]:
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                array = np.array(values, dtype).reshape(shape)
                return array if kind == "array" else array[()]
        case [("tuple", [*items])]:
            return tuple(decode(items, who))
        case [("dict", [*items])]:
            pairs = decode(items, who)
            with contextlib.suppress(TypeError, ValueError):
                return dict(pairs)
        case [("function", str(name))]:
            return _find_function(name, who)
        case [("unsaved", str(key))]:
            return supplied(key, who)
        case [("object", {"class_name": _} as config)]:
            return sharing.deserialize(config)
    raise ValueError(f"The file is damaged. {who} is {data!r:.80}, which multigrad never writes.")


def _function_name(function: Any) -> str | None:
    name, short = keras.saving.get_registered_name(function), function.__name__
    if short != "<lambda>" and keras.saving.get_registered_object(name) is function:
        return name
    for prefix, module in _KERAS_MODULES.items():
        if getattr(module, short, None) is function:
            return f"{prefix}.{short}"
    loaded_as = vars(function).get("_multigrad_saved_name")
    if loaded_as and keras.saving.get_registered_object(loaded_as) in (None, function):
        return loaded_as
    return None


def _find_function(name: str, who: str) -> Any:
    prefix, _, last = name.rpartition(".")
    if inspect.isfunction(builtin := getattr(_KERAS_MODULES.get(prefix), last, None)):
        return builtin
    if (function := keras.saving.get_registered_object(name)) is None:
        raise ValueError(
            f"{who} is the function {name!r}, which is not registered. Import the module that "
            f"defines it before loading, or pass `custom_objects={{{name!r}: function}}`."
        )
    if inspect.isfunction(function):  # One from `custom_objects` can then be saved again.
        vars(function)["_multigrad_saved_name"] = name
    return function


def split_store(store: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A layer's saved values, parted into Keras's own and those that multigrad added."""
    keys = list(store.keys())
    ours = {key: store[key][()] for key in keys if key.startswith("multigrad_")}
    return {key: store[key] for key in keys if key not in ours}, ours
