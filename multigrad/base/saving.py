"""Static values as JSON. Functions are stored by name, never as code."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from multigrad.base import nests

FORMAT = 1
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
    if (found := rest.pop("multigrad_format", 1)) > FORMAT:
        raise ValueError(
            f"This model was saved in multigrad's format {found}, and this version reads up to "
            f"format {FORMAT}. Upgrade multigrad-keras."
        )
    return rest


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
    if inspect.isfunction(value):
        return {"function": _function_name(value, who)}
    if hasattr(value, "get_config") and not isinstance(value, type):
        return {"object": keras.saving.serialize_keras_object(value)}
    raise ValueError(
        f"{who} is {value!r:.80}, which can't be saved. Use numbers, strings, arrays, lists, plain "
        "tuples, dicts, registered functions, or objects with `get_config`."
    )


def is_encoded(data: Any) -> bool:
    """False for a dict that `encode` did not make."""
    tags = ("array", "scalar", "tuple", "dict", "function", "object")
    return not isinstance(data, dict) or (len(data) == 1 and next(iter(data)) in tags)


def decode(data: Any, who: str) -> Any:
    if isinstance(data, (list, tuple)):
        return [decode(item, who) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in ("array", "scalar"):
        values, dtype, shape = content
        array = np.array(values, dtype).reshape(shape)
        return array if kind == "array" else array[()]
    if kind == "tuple":
        return tuple(decode(content, who))
    if kind == "dict":
        return dict(decode(content, who))
    if kind == "function":
        return _find_function(content, who)
    return keras.saving.deserialize_keras_object(content)


def _function_name(function: Any, who: str) -> str:
    name, short = keras.saving.get_registered_name(function), function.__name__
    if short != "<lambda>" and keras.saving.get_registered_object(name) is function:
        return name
    for prefix, module in _KERAS_MODULES.items():
        if getattr(module, short, None) is function:
            return f"{prefix}.{short}"
    loaded_as = vars(function).get("_multigrad_saved_name")
    if loaded_as and keras.saving.get_registered_object(loaded_as) in (None, function):
        return loaded_as
    raise ValueError(
        f"{who} is the function {function.__qualname__!r}, which has no registered name to save. "
        "Define it with `def` and decorate it with `@keras.saving.register_keras_serializable()`."
    )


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
