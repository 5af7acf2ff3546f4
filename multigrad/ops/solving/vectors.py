"""Tensors of any shape, taken as vectors."""

import math

import numpy as np
from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, coarsest_epsilon, dtype_of
from multigrad.ops.common import largest

_RANDOM, _PERIOD = np.random.default_rng(0), 1021
_GENERIC = _RANDOM.uniform(0.5, 1.5, _PERIOD) * _RANDOM.choice([-1, 1], _PERIOD)


def size_of(x: Tensor) -> int | None:
    """The number of entries, or `None` if that is known only at run time."""
    return math.prod(x.shape) if all(isinstance(size, int) for size in x.shape) else None


def epsilon_of(x: Tensor) -> float:
    return coarsest_epsilon([dtype_of(x)])


def generic_like(x: Tensor) -> Tensor:
    """A fixed vector with random entries of size 0.5 to 1.5, which few directions are orthogonal to."""
    shape = ops.shape(x)
    if (size := size_of(x)) is not None and size <= _PERIOD:
        return cast(_GENERIC[:size].reshape(shape), dtype_of(x))
    index = ops.arange(math.prod(shape), dtype="int32")
    lap = index // _PERIOD % (_PERIOD - 1)
    # Each lap of the table has its own order.
    places = (index % _PERIOD * (lap + 1) + lap) % _PERIOD
    return ops.reshape(ops.take(cast(_GENERIC, dtype_of(x)), places), shape)


def is_finite(x: Tensor) -> Tensor:
    return ops.all(ops.isfinite(x))


def or_one(size: Tensor) -> Tensor:
    """`size`, with 1 in place of 0, so that it is safe to divide by."""
    return ops.where(size > 0, size, ops.ones_like(size))


def norm(x: Tensor) -> Tensor:
    """The Euclidean norm, without the overflow and underflow of the squares."""
    unit = or_one(largest(x))
    return unit * ops.sqrt(ops.sum(ops.square(x / unit)))
