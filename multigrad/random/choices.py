"""Draws of integers, classes, orders and keys."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from multigrad.base.arguments import is_count
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_tensor
from multigrad.random.libraries import Library
from multigrad.random.parameters import checked_shape, integer_dtype, require, values_of
from multigrad.random.streams import SeedOrKey, Stream, library_of
from multigrad.random.threefry import top_bits


def split(seed: SeedOrKey, n: int) -> Tensor:
    """Returns `n` keys, as an int32 tensor of shape (n, 2). Each row is a `seed` with draws of its own.

    Examples:
        >>> draw = lambda key: mg.random.normal((3,), seed=key)
        >>> tuple(mg.vmap(draw)(mg.random.split(0, 5)).shape)
        (5, 3)
    """
    if not _is_size(n):
        raise ValueError(f"`n` must be an integer from 0, not {n!r}.")
    stream = Stream(seed, checked_shape([n]))
    first = -(2**31) + (0 if stream.start is None else stream.start)  # No draw has such a counter.
    return stream.result(stream.words(stream.shape[0], first), "int32")


def _is_size(n: Any) -> bool:
    """An integer from 0, or the scalar tensor or the symbol that stands for one."""
    if isinstance(n, (numbers.Number, str, Sequence, type(None))):
        return is_count(n, 0)
    return not len(getattr(n, "shape", ()))


def randint(
    shape: Sequence[Any], minval: Any, maxval: Any, dtype: Any = "int32", *, seed: SeedOrKey
) -> Tensor:
    """Draws integers from `minval` to `maxval` − 1. The bounds must fit int32, whatever the `dtype`."""
    shape, dtype = checked_shape(shape), integer_dtype(dtype)
    least, most = max(np.iinfo(dtype).min, 1 - 2**31), min(np.iinfo(dtype).max + 1, 2**31)
    is_within = lambda x: (x % 1 == 0) & (x.astype(float) >= least) & (x.astype(float) <= most)  # noqa: E731
    for name, bound in (("minval", minval), ("maxval", maxval)):
        require(name, bound, shape, is_within, f"a whole number from {least} to {most}")
    low, high = values_of(minval), values_of(maxval)
    if low is not None and high is not None and not np.all(low < high):
        raise ValueError(f"`minval` must be below `maxval`: got {minval}, {maxval}.")
    stream = Stream(seed, shape, (minval, maxval))
    first = stream.convert(minval, "int32")
    end = stream.convert(maxval if high is None else high.astype("int64").astype("int32"), "int32")
    with np.errstate(over="ignore"):
        return stream.result(first + _share_of(stream.ops, end - first, *stream.pairs()), dtype)


def _share_of(ops: Library, width: Tensor, high: Tensor, low: Tensor) -> Tensor:
    """The whole part of `width` times a fraction of 64 bits. All three words count as unsigned."""
    a, b = high * width, _upper_word(ops, low, width)
    carry = top_bits((a & b) | ((a | b) & ~(a + b)), 1, ops)
    return _upper_word(ops, high, width) + carry


def _upper_word(ops: Library, x: Tensor, y: Tensor) -> Tensor:
    """Returns the upper 32 bits of the unsigned product, from 16-bit halves that can't overflow."""
    (x1, x0), (y1, y0) = ((top_bits(each, 16, ops), each & 0xFFFF) for each in (x, y))
    middle = x1 * y0 + top_bits(x0 * y0, 16, ops)
    return x1 * y1 + top_bits(middle, 16, ops) + top_bits(x0 * y1 + (middle & 0xFFFF), 16, ops)


def categorical(
    logits: Tensor, num_samples: int, dtype: Any = "int32", *, seed: SeedOrKey
) -> Tensor:
    """Draws `num_samples` classes for each row of `logits`, which has shape (rows, classes).

    It adds Gumbel noise to the logits, and takes the largest. A logit of −∞ is never drawn.
    """
    ops, dtype = library_of(seed), integer_dtype(dtype)
    if not _is_size(num_samples):
        raise ValueError(f"`num_samples` must be an integer from 0, not {num_samples!r}.")
    logits = logits if hasattr(logits, "shape") else np.asarray(logits)
    if len(logits.shape) != 2 or logits.shape[1] == 0:
        raise ValueError(f"`logits` must have shape (rows, classes), not {tuple(logits.shape)}.")
    if (values := values_of(logits)) is not None and not np.all(np.isfinite(values.max(1))):
        raise ValueError("`logits` must have a finite entry in each row, and no NaN or +∞.")
    logits = ops.convert_to_tensor(logits, "float32")
    rows, classes = ops.shape(logits)
    stream = Stream(seed, checked_shape((rows, num_samples)), inner=(classes,))
    with np.errstate(divide="ignore"):
        noise = -stream.ops.log(-stream.ops.log(stream.units("float32") + 2.0**-26))
    logits = logits - ops.max(logits, axis=1, keepdims=True)
    return ops.cast(ops.argmax(logits[:, None] + stream.result(noise, "float32"), axis=-1), dtype)


def shuffle(x: Tensor, axis: int = 0, *, seed: SeedOrKey) -> Tensor:
    """Puts the slices of `x` along `axis` in a random order. Each slice stays whole."""
    ops = library_of(seed)
    x = ops.convert_to_tensor(x, dtype_of(x) if is_tensor(x) else None)
    if not is_count(axis, -len(x.shape)) or axis >= len(x.shape):
        raise ValueError(f"`axis` must be an axis of `x`, of shape {tuple(x.shape)}, not {axis!r}.")
    stream = Stream(seed, checked_shape([ops.shape(x)[axis]]))
    # A stable sort by one word and then by the other, since one alone would tie in a long axis.
    major, minor = (top_bits(each, 31, stream.ops) for each in stream.pairs())
    order = stream.ops.argsort(minor)
    order = stream.ops.take(order, stream.ops.argsort(stream.ops.take(major, order)))
    return ops.take(x, stream.result(order, "int32"), axis=axis)
