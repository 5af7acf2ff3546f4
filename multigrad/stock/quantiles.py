"""Repairs of quantiles, percentiles and medians."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.hooks import Handler
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, is_float, widen_half
from multigrad.stock.kinks import Proceed

_METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


def quantile(skips_nan: bool) -> Handler:
    def handler(
        proceed: Proceed,
        x: Any,
        q: Any,
        axis: Any = None,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Tensor:
        x = ops.convert_to_tensor(x)
        rank, dtype = len(x.shape), dtype_of(x) if is_float(dtype_of(x)) else keras.config.floatx()
        named = np.ravel(range(rank) if axis is None else axis).tolist()
        if method not in _METHODS or not named or not all(-rank <= each < rank for each in named):
            return proceed(x, q, axis=axis, method=method, keepdims=keepdims)  # It has the errors.
        axes, sizes = sorted(each % rank for each in named), ops.shape(x)
        others = [each for each in range(rank) if each not in axes]
        rows = ops.reshape(ops.transpose(x, others + axes), (-1, math.prod(sizes[i] for i in axes)))
        rows = widen_half(cast(rows, dtype))
        q = cast(np.asarray(q) if isinstance(q, (list, tuple)) else q, dtype_of(rows))
        result = _of_rows(rows, ops.reshape(q, (-1, 1, 1)), method)
        if not skips_nan:
            result = ops.where(ops.any(ops.isnan(rows), axis=1, keepdims=True), math.nan, result)
        kept = [1 if i in axes else sizes[i] for i in (range(rank) if keepdims else others)]
        return cast(ops.reshape(result, (*ops.shape(q), *kept)), dtype)

    return handler


def _of_rows(rows: Tensor, q: Tensor, method: str) -> Tensor:
    """Interpolates between two order statistics, each of which shares its gradient among tied entries."""
    dtype, fixed = dtype_of(rows), ops.stop_gradient(rows)
    ordered = ops.sort(ops.where(ops.isnan(fixed), math.inf, fixed), axis=1)[None]
    last = ops.sum(cast(ops.equal(fixed, fixed), dtype), axis=1, keepdims=True) - 1

    def statistic(place: Tensor) -> Tensor:
        value = ops.take_along_axis(
            ordered, cast(ops.clip(place, 0, ops.maximum(last, 0)), "int32"), axis=2
        )
        is_tied = ops.equal(fixed, value) & ops.isfinite(fixed)
        moves = ops.sum(ops.where(is_tied, rows - fixed, 0), axis=2, keepdims=True)
        return value + moves / ops.maximum(ops.sum(cast(is_tied, dtype), axis=2, keepdims=True), 1)

    # A place that is whole or a half but for rounding must not fall to either side of that.
    exact = q * last
    near = ops.round(2 * exact) / 2
    place = ops.where(ops.abs(exact - near) <= 3 * float(np.finfo(dtype).eps) * near, near, exact)
    if method in ("lower", "higher", "nearest"):
        place = {"lower": ops.floor, "higher": ops.ceil, "nearest": ops.round}[method](place)
    below, above = ops.floor(place), ops.ceil(place)
    share, low = exact - below if method == "linear" else 0.5, statistic(below)
    between = (1 - share) * low + share * statistic(above)
    is_defined = (last >= 0) & (q >= 0) & (q <= 1)
    return ops.where(is_defined, ops.where(above > below, between, low), math.nan)


def by_quantile(name: str, q_of: Callable[..., Any]) -> Handler:
    """For `median` and `percentile`. `q_of` takes their leading arguments after `x`."""
    count = q_of.__code__.co_argcount

    def handler(proceed: Proceed, x: Any, *args: Any, **options: Any) -> Tensor:
        options |= zip(("axis", *["method"] * count, "keepdims"), args[count:], strict=False)
        return getattr(ops, name)(x, q_of(*args[:count]), **options)

    return handler
