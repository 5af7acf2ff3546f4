"""Repairs of functions that combine entries: norms, pools, scatters and matrices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.hooks import Handler
from multigrad.base.keras_internals import standardize_data_format
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, widen_half
from multigrad.stock.kinks import Proceed, constant_where, for_floats, is_float_tensor


@for_floats
def norm(
    proceed: Proceed, x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Tensor:
    if ord in (1, -1, math.inf, -math.inf):
        x = constant_where(ops.equal(x, 0), x)
    is_zero = ops.equal(proceed(ops.stop_gradient(x), ord=ord, axis=axis, keepdims=True), 0)
    safe = proceed(ops.where(is_zero, 1, x), ord=ord, axis=axis, keepdims=keepdims)
    return ops.where(ops.reshape(is_zero, ops.shape(safe)), 0, safe)


def root_of(variance: str) -> Handler:
    @for_floats
    def std(proceed: Proceed, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        square = getattr(ops, variance)(widen_half(x), axis, keepdims)
        is_zero = ops.equal(square, 0)
        return cast(ops.where(is_zero, 0, ops.sqrt(ops.where(is_zero, 1, square))), dtype_of(x))

    return std


def from_initial(combine: Callable[[Tensor, Any], Tensor]) -> Handler:
    @for_floats
    def reduce(
        proceed: Proceed, x: Tensor, axis: Any = None, keepdims: bool = False, initial: Any = None
    ) -> Tensor:
        if initial is None or 0 in x.shape:
            return proceed(x, axis=axis, keepdims=keepdims, initial=initial)
        return combine(proceed(x, axis=axis, keepdims=keepdims), initial)

    return reduce


@for_floats
def first_nan(proceed: Proceed, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """As in NumPy, the index of the extreme is that of the first NaN, if there is one."""
    is_nan, along = ops.isnan(x), {"axis": axis, "keepdims": keepdims}
    first = ops.argmax(ops.cast(is_nan, "int32"), **along)
    return ops.where(ops.any(is_nan, **along), first, proceed(x, **along))


def argpartition(proceed: Proceed, x: Any, kth: int, axis: int | None = -1) -> Tensor:
    x = ops.convert_to_tensor(x)
    size = x.shape[axis] if axis is not None else None
    if size is not None and not -size <= kth < size:
        raise ValueError(f"`kth` must be an index along an axis of length {size}, not {kth}.")
    return ops.argsort(x, axis)


def one_hot(
    proceed: Proceed, x: Any, num_classes: int, axis: int = -1, dtype: Any = None, **options: Any
) -> Tensor:
    return proceed(x, num_classes, axis=axis, dtype=dtype or keras.config.floatx(), **options)


def nonzero(proceed: Proceed, x: Any) -> tuple[Tensor, ...]:
    return tuple(proceed(x))


@for_floats
def unique(proceed: Proceed, x: Tensor, *args: Any, **options: Any) -> Any:
    """Gives a zero gradient if there is no `size`, as JAX does. TensorFlow and torch raise an error."""
    is_sized = options.get("size", args[5] if len(args) > 5 else None) is not None
    return proceed(x if is_sized else ops.stop_gradient(x), *args, **options)


def histogram(proceed: Proceed, x: Any, bins: Any = 10, range: Any = None) -> tuple[Tensor, Tensor]:
    """The edges are exact where they can be, so that a value on one falls in the bin above."""
    x = ops.ravel(ops.stop_gradient(x))
    counts, edges = proceed(x, bins=bins, range=range)
    if isinstance(bins, int):
        steps = ops.arange(bins, dtype=dtype_of(edges))
        edges = ops.append(edges[0] + (edges[-1] - edges[0]) / bins * steps, edges[-1:])
        x = cast(x, dtype_of(edges))
        places = ops.searchsorted(edges[1:-1], x, "right")
        is_inside = cast((x >= edges[0]) & (x <= edges[-1]), "int32")
        counts = cast(ops.scatter(places[:, None], is_inside, (bins,)), dtype_of(counts))
    return counts, edges


def _ties(x: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros that take the gradient of each entry which equals `best`, and a 1 for each of those."""
    is_tied = ops.equal(x, best) & ops.isfinite(x)
    tied = ops.where(is_tied, x, 0)
    return tied - ops.stop_gradient(tied), cast(is_tied, dtype_of(x))


def segment_extreme(empty: float) -> Handler:
    @for_floats
    def reduce(
        proceed: Proceed,
        data: Tensor,
        segment_ids: Any,
        num_segments: Any = None,
        sorted: bool = False,
    ) -> Tensor:
        ones = proceed(ops.ones_like(data), segment_ids, num_segments, sorted)
        best = proceed(ops.stop_gradient(data), segment_ids, num_segments, sorted)
        if 0 not in best.shape:
            count = ops.shape(best)[0]
            own = ops.take(best, ops.clip(segment_ids, 0, count - 1), axis=0)
            moves, counts = (ops.segment_sum(x, segment_ids, count) for x in _ties(data, own))
            best = best + moves / ops.maximum(counts, 1)
        return ops.where(ops.equal(ones, 1), best, empty)

    return reduce


def scatter_update(
    proceed: Proceed, inputs: Any, indices: Any, updates: Any, reduction: str | None = None
) -> Tensor:
    """The last update of a place wins, and the others get no gradient. A GPU would take any of them."""
    has_rivals = is_float_tensor(updates) and len(updates.shape) and 0 not in updates.shape
    is_extreme = reduction in ("max", "min") and is_float_tensor(inputs)
    if (reduction and not is_extreme) or not has_rivals:
        return proceed(inputs, indices, updates, reduction)
    inputs, indices = ops.convert_to_tensor(inputs), ops.convert_to_tensor(indices, "int32")
    sizes, places = ops.shape(inputs)[: indices.shape[-1]], ops.unstack(indices, axis=-1)
    flat, is_inside = 0, True
    for place, size in zip(places, sizes, strict=True):
        flat = flat * size + place % size
        is_inside = ops.logical_and(is_inside, (place >= -size) & (place < size))
    if reduction:  # Tied entries share the gradient.
        best = proceed(ops.stop_gradient(inputs), indices, ops.stop_gradient(updates), reduction)
        own = ops.take(ops.reshape(best, (-1, *ops.shape(best)[len(places) :])), flat, axis=0)
        pairs = zip(_ties(inputs, best), _ties(updates, own), strict=True)
        moves, counts = (proceed(old, indices, new, "add") for old, new in pairs)
        return best + moves / ops.maximum(counts, 1)
    is_last = ops.reshape(_is_last(ops.ravel(ops.where(is_inside, flat, -1))), ops.shape(flat))
    # The others go to a spare row at the end, which no index of the caller's may reach.
    first = places[0] + cast(places[0] >= sizes[0], "int32") - cast(places[0] < 0, "int32")
    indices = ops.stack([ops.where(is_last, first, sizes[0]), *places[1:]], axis=-1)
    padded = ops.concatenate([inputs, ops.zeros_like(inputs[:1])])
    return proceed(padded, indices, updates)[:-1]


def _is_last(keys: Tensor) -> Tensor:
    """Whether no later entry of the vector equals each."""
    order = ops.argsort(keys)  # It is stable.
    ordered = ops.take(keys, order)
    ends = ops.concatenate([ops.not_equal(ordered[:-1], ordered[1:]), ops.ones((1,), "bool")])
    return ops.take(ends, ops.argsort(order))


@for_floats
def max_pool(
    proceed: Proceed,
    inputs: Tensor,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """The first largest entry gets the gradient. For that, in 3D it pools each plane and then the depth."""
    if plugin().pools_share_ties and padding in ("same", "valid"):
        if 0 in (pooled := proceed(inputs, pool_size, strides, padding, data_format)).shape:
            return pooled  # Otherwise, that call has only checked the arguments.
        by_axes = functools.partial(_pool_by_axes, pool_size, strides or pool_size, padding)
        return with_channels_last(by_axes, inputs, data_format)
    if len(inputs.shape) != 5:
        return proceed(inputs, pool_size, strides, padding, data_format)
    size, step = (
        tuple(np.broadcast_to(each, 3).tolist()) for each in (pool_size, strides or pool_size)
    )

    def pool(x: Tensor) -> Tensor:
        batch, depth, height, width, channels = ops.shape(x)
        x = ops.reshape(x, (batch * depth, height, width, channels))
        x = proceed(x, size[1:], step[1:], padding, "channels_last")
        _, height, width, _ = ops.shape(x)
        x = ops.reshape(x, (batch, depth, height * width, channels))
        x = proceed(x, (size[0], 1), (step[0], 1), padding, "channels_last")
        return ops.reshape(x, (batch, ops.shape(x)[1], height, width, channels))

    return with_channels_last(pool, inputs, data_format)


def _pool_by_axes(pool_size: Any, strides: Any, padding: str, x: Tensor) -> Tensor:
    sizes, steps = (np.broadcast_to(each, len(x.shape) - 2) for each in (pool_size, strides))
    for axis in range(len(sizes), 0, -1):
        length, size, step = x.shape[axis], sizes[axis - 1], steps[axis - 1]
        starts = np.arange(0, length if padding == "same" else length - size + 1, step)
        starts -= max(starts[-1] + size - length, 0) // 2
        x = _first_largest(x, np.clip(starts[:, None] + np.arange(size), 0, length - 1), axis)
    return x


def _first_largest(x: Tensor, places: np.ndarray, axis: int) -> Tensor:
    """Each row of `places` is a window along the axis."""
    windows = ops.take(x, places.astype("int32"), axis)
    first = ops.argmax(windows, axis + 1, keepdims=True)
    return ops.squeeze(ops.take_along_axis(windows, first, axis + 1), axis + 1)


@for_floats
def adaptive_max_pool(
    proceed: Proceed, inputs: Tensor, output_size: Any, data_format: str | None = None
) -> Tensor:
    """Pools one axis at a time, so that the first largest entry gets the gradient."""

    def pool(x: Tensor) -> Tensor:
        for axis, size in reversed(
            list(enumerate(np.broadcast_to(output_size, len(x.shape) - 2), 1))
        ):
            ends = np.arange(size + 1) * x.shape[axis]
            starts, stops = ends[:-1, None] // size, -(-ends[1:, None] // size)
            places = np.minimum(starts + np.arange((stops - starts).max()), stops - 1)
            x = _first_largest(x, places, axis)
        return x

    return with_channels_last(pool, inputs, data_format)


def with_channels_last(
    function: Callable[[Tensor], Tensor], x: Tensor, data_format: str | None, ops: Any = ops
) -> Tensor:
    """Calls a function of a batch whose channels are its last axis."""
    if standardize_data_format(data_format) == "channels_last":
        return function(x)
    return ops.moveaxis(function(ops.moveaxis(x, 1, -1)), -1, 1)


@for_floats
def det(proceed: Proceed, x: Tensor) -> Tensor:
    """At a singular matrix, the gradient is its cofactors, which the singular values give."""
    value, fixed = proceed(x), ops.stop_gradient(ops.where(ops.isfinite(x), x, 0))
    u, s, vh = ops.svd(fixed)
    others = ops.prod(ops.where(ops.eye(x.shape[-1]) > 0, 1, s[..., None, :]), axis=-1)
    cofactors = (proceed(u) * proceed(vh))[..., None, None] * ((u * others[..., None, :]) @ vh)
    return ops.where(ops.equal(value, 0), ops.sum(cofactors * (x - fixed), (-2, -1)), value)


@for_floats
def symmetrized(proceed: Proceed, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return proceed((x + ops.swapaxes(x, -1, -2)) / 2, *args, **kwargs)


@for_floats
def cholesky_inverse(proceed: Proceed, x: Tensor, upper: bool = False) -> Tensor:
    return proceed((ops.triu if upper else ops.tril)(x), upper=upper)
