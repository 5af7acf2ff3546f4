"""Checks and casts that the ready-made ops share."""

import functools
import math
import numbers
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from multigrad.base.arguments import is_count
from multigrad.base.errors import RefusedValue
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import sees_only_some_rows

Function = typing.TypeVar("Function", bound=Callable[..., Any])


def refuse(op: str, problem: str) -> typing.NoReturn:
    """Raises a `ValueError` about an op. `op` is a name in `multigrad.ops`, or a full name."""
    name = f"multigrad.{op}" if op.isidentifier() else op
    raise ValueError(f"Op {name!r} {problem}.")


def require(condition: Any, op: str, problem: str) -> None:
    if not condition:
        refuse(op, problem)


def require_positive(op: str, **options: Any) -> None:
    for name, value in options.items():
        valid = isinstance(value, numbers.Real) and 0 < float(value) < math.inf
        require(valid, op, f"needs a positive number as `{name}`, not {value!r}")


def require_count(op: str, **options: Any) -> None:
    for name, value in options.items():
        require(is_count(value), op, f"needs a positive integer as `{name}`, not {value!r}")


def require_floats(op: str, **inputs: Any) -> None:
    for name, x in inputs.items():
        if not (ops.is_tensor(x) and "float" in ops.dtype(x)):  # Only then, as printing it is slow.
            refuse(op, f"needs one float tensor or array as `{name}`, not {x!r:.60}")


def require_whole_batch(op: str, part: str, remedy: str) -> None:
    if sees_only_some_rows():
        problem = f"would compute {part} from one replica's rows. {remedy}"
        raise RefusedValue.of("replicas", f"Op 'multigrad.{op}' {problem}.")


def widened(*tensors: Tensor) -> list[Tensor]:
    """Casts to one dtype of at least 32 bits: long sums and small differences need them."""
    dtype = "float64" if any(ops.dtype(x) == "float64" for x in tensors) else "float32"
    return [ops.cast(x, dtype) for x in tensors]


def constant(value: float, like: Tensor) -> Tensor:
    """`value` in the dtype of `like`. On JAX, a bare Python float may be rounded to float32 first."""
    return ops.convert_to_tensor(np.array(value), ops.dtype(like))


def in_own_dtypes(function: Function) -> Function:
    """Decorator that turns `torch.autocast` off, for a forward or a backward that needs float32."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with plugin().setting("own dtypes"):
            return function(*args, **kwargs)

    return typing.cast(Function, wrapper)


def largest(x: Tensor) -> Tensor:
    """The largest magnitude, or 0 if `x` is empty."""
    if all(isinstance(size, int) and size for size in x.shape):
        return ops.max(ops.abs(x))
    return ops.max(ops.pad(ops.reshape(ops.abs(x), (-1,)), [(0, 1)]))
