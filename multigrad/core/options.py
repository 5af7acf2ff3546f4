"""Options are static: these checks keep anything that changes or trains out of them."""

import contextlib
import functools
import types
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import keras
import numpy as np
from multigrad.core import nests
from multigrad.core.tensors import is_tensor

_PLAIN = (bool, int, float, str)


def check_options(label: str, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        for leaf in nests.flatten(value)[0]:
            if kind := _forbidden_kind(leaf):
                raise TypeError(
                    f"{label} got {kind} in the option {name!r}, but options are static and get "
                    "no gradient. Pass tensors and weights as inputs, before the `*`."
                )


def _forbidden_kind(value: Any) -> str | None:
    if isinstance(value, _PLAIN):
        return None
    if isinstance(value, types.MethodType):
        value = value.__self__
    if isinstance(value, keras.Variable):
        return "a variable"
    if isinstance(value, keras.KerasTensor) or is_tensor(value):
        return "a tensor"
    if isinstance(value, keras.Layer) and value.weights:
        return "a layer with weights"
    if isinstance(value, functools.partial):
        held = nests.flatten([value.func, value.args, value.keywords])[0]
        return next(filter(None, map(_forbidden_kind, held)), None)
    return None


def fingerprint(value: Any) -> Hashable:
    """Identifies one leaf of an option without keeping it, or a model behind it, alive."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.generic):
        return value.item()
    with contextlib.suppress(TypeError):
        reference = weakref.ref(value)
        hash(reference)
        return reference
    return object()  # Equal to nothing, so such a call is checked every time.
