"""Tensors of any shape, taken as vectors."""

import math

import numpy as np
from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, has_unknown
from multigrad.ops.common import largest

_SPREAD = np.random.default_rng(0).uniform(-1, 1, 1021)
_GENERIC = _SPREAD + np.copysign(0.5, _SPREAD)


def size_of(x: Tensor) -> int | None:
    """`None` if it is known only at run time."""
    is_known = not has_unknown(x.shape) and all(isinstance(size, int) for size in x.shape)
    return math.prod(x.shape) if is_known else None


def epsilon_of(x: Tensor) -> float:
    return float(np.finfo(dtype_of(x)).eps)


def generic_like(x: Tensor) -> Tensor:
    """A fixed vector that has a share in every direction, with entries of size 0.5 to 1.5."""
    shape = ops.shape(x)
    if (size := size_of(x)) is not None and size <= _GENERIC.size:
        return cast(_GENERIC[:size].reshape(shape), dtype_of(x))
    places = ops.arange(math.prod(shape), dtype="int32") % _GENERIC.size
    return ops.reshape(ops.take(cast(_GENERIC, dtype_of(x)), places), shape)


def is_finite(x: Tensor) -> Tensor:
    return ops.all(ops.isfinite(x))


def or_one(size: Tensor) -> Tensor:
    """A size to divide by."""
    return ops.where(size > 0, size, ops.ones_like(size))


def norm(x: Tensor) -> Tensor:
    """The Euclidean norm, without the overflow and underflow of the squares."""
    unit = or_one(largest(x))
    return unit * ops.sqrt(ops.sum(ops.square(x / unit)))
