"""Checks on the arguments of a draw. They come before it, so that a mistake doesn't move a generator."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from multigrad.base.arguments import is_count
from multigrad.base.versions import X64_REMEDY, keeps_64_bits
from multigrad.engine.plugin import plugin
from multigrad.engine.tensors import is_float, is_tensor
from multigrad.random.streams import DIGITS

_PLAIN = (numbers.Number, np.ndarray, np.generic, str, type(None))


def checked_shape(shape: Any) -> tuple[Any, ...]:
    """A tuple of integers, with a scalar tensor or a symbol for a size that is known only at run time."""
    if hasattr(shape, "dtype") and len(shape.shape) == 1:
        shape = [shape[index] for index in range(shape.shape[0])]
    if not hasattr(shape, "__iter__") or any(
        size is None or isinstance(size, (float, str)) or (is_count(size, -(2**63)) and size < 0)
        for size in shape
    ):
        raise ValueError(
            f"`shape` must be a tuple of sizes, not {shape!r}. For an unknown batch, use `ops.shape(x)`."
        )
    known = (values_of(size) if hasattr(size, "shape") else None for size in shape)
    return tuple(
        size if value is None else int(value) for size, value in zip(shape, known, strict=True)
    )


def float_dtype(dtype: Any) -> tuple[str, str]:
    """Returns the name of a float dtype, and the dtype to compute in."""
    name = keras.backend.standardize_dtype(dtype)
    if name not in (*DIGITS, "float64"):
        raise ValueError(f"`dtype` must be a float dtype, not {dtype!r}.")
    if name == "float64" and not keeps_64_bits():
        raise ValueError(f"`dtype='float64'` needs {X64_REMEDY}.")
    return name, name if name == "float64" else "float32"


def integer_dtype(dtype: Any) -> str:
    name = keras.backend.standardize_dtype(dtype or "int32")
    if "int" not in name:
        raise ValueError(f"`dtype` must be an integer dtype, not {dtype!r}.")
    return name


def values_of(parameter: Any) -> np.ndarray | None:
    """Returns a parameter's values, or `None` if they are traced or on an accelerator."""
    if is_tensor(parameter):
        return plugin().on_host(plugin().as_tensor(parameter))
    is_plain = all(isinstance(x, _PLAIN) for x in keras.tree.flatten(parameter))
    return np.asarray(parameter) if is_plain else None


def require(
    name: str, parameter: Any, shape: Sequence[Any], holds: Callable[[np.ndarray], Any], what: str
) -> None:
    """Raises unless the parameter is `what`, and can be broadcast to `shape`."""
    values = values_of(parameter)
    if values is not None:
        is_real = values.dtype.kind in "iu" or is_float(values.dtype.name)
        if not (is_real and np.all(np.isfinite(values) & holds(values))):
            raise ValueError(f"`{name}` must be {what}, not {parameter!r:.80}.")
    own = tuple(getattr(parameter if values is None else values, "shape", ()))
    sizes = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(is_count(a, 2) and is_count(b, 0) and a != b for a, b in sizes):
        raise ValueError(
            f"`{name}` has shape {own}, which can't be broadcast to `shape` {tuple(shape)}."
        )
