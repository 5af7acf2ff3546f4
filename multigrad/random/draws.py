"""Uniform and normal draws. Entry i depends only on the seed and i, not on the shape."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops
from multigrad.base.errors import Unsupported
from multigrad.base.hooks import DRAWS
from multigrad.base.versions import X64_REMEDY, keeps_64_bits
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import shard_of_step
from multigrad.engine.tensors import cast
from multigrad.random.threefry import threefry, top_bits
from multigrad.variables.state import check_draw

Seed: TypeAlias = int | keras.random.SeedGenerator
_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24}
DRAWS.add((__name__, "_words"))


def uniform(
    shape: Sequence[Any], minval: float = 0.0, maxval: float = 1.0, dtype: Any = None, *, seed: Seed
) -> Tensor:
    """Draws from [minval, maxval), with the same bits on every backend.

    Args:
        shape: Sizes, which may come from `keras.ops.shape`.
        dtype: A float dtype. Defaults to `keras.config.floatx()`.
        seed: An integer gives the same draw each time. A `SeedGenerator` moves on after each.

    Examples:
        >>> tuple(mg.random.uniform((2, 3), seed=7).shape)
        (2, 3)
    """
    check_draw("A SeedGenerator", seed)
    return unchecked_uniform(shape, minval, maxval, dtype, seed, _start_on_replica(shape))


def unchecked_uniform(
    shape: Sequence[Any], minval: float, maxval: float, dtype: Any, seed: Seed, start: Any = None
) -> Tensor:
    """`uniform`, for a caller that has made sure that the draw happens exactly once.

    With `start`, it gives the entries of a longer draw, from that position on.
    """
    dtype = _float_dtype(dtype)
    if not -math.inf < minval < maxval < math.inf:
        raise ValueError(
            f"`minval` must be below `maxval`, and both finite: got {minval}, {maxval}."
        )
    count = _count(shape)
    if dtype == "float64":
        values = _unit64(*_words(count, seed, 0 if start is None else start))
    elif start is None:
        values = _unit(_interleave(*_words((count + 1) // 2, seed))[:count], _DIGITS[dtype])
    else:
        words = _interleave(*_words(count // 2 + 1, seed, start // 2))
        values = _unit(words[start % 2 : start % 2 + count], _DIGITS[dtype])
    if (minval, maxval) != (0, 1):
        # A sum and then a product: the other order would be fused, and rounded once, on some engines.
        wide, width = ops.dtype(values), maxval - minval
        values = (values + cast(minval / width, wide)) * cast(width, wide)
        top = np.nextafter(np.array(maxval).astype(dtype), np.array(minval).astype(dtype))
        values = ops.minimum(ops.maximum(values, cast(minval, wide)), cast(float(top), wide))
    return ops.reshape(ops.cast(values, dtype), shape)


def normal(
    shape: Sequence[Any], mean: float = 0.0, stddev: float = 1.0, dtype: Any = None, *, seed: Seed
) -> Tensor:
    """Draws normal values by the Box-Muller transform, equal to rounding on every backend.

    The arguments are as for `uniform`.
    """
    dtype = _float_dtype(dtype)
    if not 0 <= stddev < math.inf:
        raise ValueError(f"`stddev` must be a finite number from 0, not {stddev!r}.")
    wide = "float64" if dtype == "float64" else "float32"
    check_draw("A SeedGenerator", seed)
    count, start = _count(shape), _start_on_replica(shape)
    pairs = unchecked_uniform((count, 2), 0, 1, wide, seed, None if start is None else 2 * start)
    first, second = ops.unstack(pairs, axis=1)
    values = ops.sqrt(-2 * ops.log(1 - first)) * ops.cos(cast(2 * math.pi, wide) * second)
    return ops.reshape(ops.cast(values * cast(stddev, wide) + cast(mean, wide), dtype), shape)


def _start_on_replica(shape: Sequence[Any]) -> Any:
    """In a model's own step, a draw with as many rows as the batch is part of one for all replicas."""
    if (shard := shard_of_step()) is None or not isinstance(shape, (list, tuple)) or not shape:
        return None
    is_by_row = ops.cast(ops.equal(shape[0], shard.rows), "int32")
    return is_by_row * shard.start * math.prod(shape[1:])


def check_seed(seed: Any) -> None:
    is_integer = isinstance(seed, (int, np.integer)) and not isinstance(seed, bool)
    if not (isinstance(seed, keras.random.SeedGenerator) or (is_integer and 0 <= seed < 2**31)):
        raise ValueError(
            f"`seed` must be an integer from 0 to 2**31 - 1 or a keras.random.SeedGenerator, not {seed!r}."
        )


def _words(count: Any, seed: Seed, start: Any = 0) -> tuple[Tensor, Tensor]:
    """The key is (seed, number of earlier draws), and the counter (position, 0)."""
    check_seed(seed)
    key = ops.cast(
        seed.next()
        if isinstance(seed, keras.random.SeedGenerator)
        else np.array([seed, 0], "int32"),
        "int32",
    )
    positions = ops.arange(start, start + count, dtype="int32")
    if (file := plugin().frozen_file()) and file.is_onnx:
        raise Unsupported.of(
            "export",
            "`multigrad.random` can't be exported to ONNX, whose converters don't keep its integer "
            "arithmetic. Draw the numbers in `build`, or pass them in.",
        )
    first, second = plugin().compile(_words_at, "elementwise")(positions, key)
    return first, second


def _words_at(positions: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    return threefry((key[0], key[1]), (positions, ops.zeros_like(positions)))


def _interleave(a: Tensor, b: Tensor) -> Tensor:
    return ops.reshape(ops.stack([a, b], axis=1), (2 * ops.shape(a)[0],))


def _unit(words: Tensor, digits: int) -> Tensor:
    return ops.cast(top_bits(words, digits), "float32") * 2.0**-digits


def _unit64(a: Tensor, b: Tensor) -> Tensor:
    high, low = ops.cast(top_bits(a, 27), "float64"), ops.cast(top_bits(b, 26), "float64")
    return high * 2.0**-27 + low * 2.0**-53


def _count(shape: Sequence[Any]) -> Any:
    if not hasattr(shape, "__iter__") or any(
        size is None or isinstance(size, float) or (isinstance(size, int | np.integer) and size < 0)
        for size in shape
    ):
        raise ValueError(
            f"`shape` must be a tuple of sizes, not {shape!r}. For an unknown batch, use `ops.shape(x)`."
        )
    return math.prod(shape)


def _float_dtype(dtype: Any) -> str:
    name = keras.backend.standardize_dtype(dtype)
    if name not in (*_DIGITS, "float64"):
        raise ValueError(f"`dtype` must be a float dtype, not {dtype!r}.")
    if name == "float64" and not keeps_64_bits():
        raise ValueError(f"`dtype='float64'` needs {X64_REMEDY}.")
    return name
