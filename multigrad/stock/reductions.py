"""Repairs of functions that combine entries: norms, pools, scatters and matrices."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.hooks import Handler
from multigrad.base.keras_internals import standardize_data_format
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


def empty_as(value: float) -> Handler:
    @for_floats
    def reduce(
        proceed: Proceed,
        data: Tensor,
        segment_ids: Any,
        num_segments: Any = None,
        sorted: bool = False,
    ) -> Tensor:
        ones = proceed(ops.ones_like(data), segment_ids, num_segments, sorted)
        return ops.where(
            ops.equal(ones, 1), proceed(data, segment_ids, num_segments, sorted), value
        )

    return reduce


def scatter_update(
    proceed: Proceed, inputs: Any, indices: Any, updates: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """The last update of a place wins, and the others get no gradient. A GPU would take any of them."""
    has_rivals = is_float_tensor(updates) and len(updates.shape) and 0 not in updates.shape
    if any((*args, *kwargs.values())) or not has_rivals:
        return proceed(inputs, indices, updates, *args, **kwargs)
    inputs, indices = ops.convert_to_tensor(inputs), ops.convert_to_tensor(indices, "int32")
    sizes, places = ops.shape(inputs)[: indices.shape[-1]], ops.unstack(indices, axis=-1)
    flat, is_inside = 0, True
    for place, size in zip(places, sizes, strict=True):
        flat = flat * size + place % size
        is_inside = ops.logical_and(is_inside, (place >= -size) & (place < size))
    is_last = ops.reshape(_is_last(ops.ravel(ops.where(is_inside, flat, -1))), ops.shape(flat))
    # The others go to a spare row at the end, which no index of the caller's may reach.
    first = places[0] + cast(places[0] >= sizes[0], "int32") - cast(places[0] < 0, "int32")
    indices = ops.stack([ops.where(is_last, first, sizes[0]), *places[1:]], axis=-1)
    padded = ops.concatenate([inputs, ops.zeros_like(inputs[:1])])
    return proceed(padded, indices, updates, *args, **kwargs)[:-1]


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
    """In 3D, it pools each plane and then the depth, so that the first largest entry gets the gradient."""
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


@for_floats
def adaptive_max_pool(
    proceed: Proceed, inputs: Tensor, output_size: Any, data_format: str | None = None
) -> Tensor:
    """One axis at a time, for the same reason."""

    def pool(x: Tensor) -> Tensor:
        for axis, size in reversed(
            list(enumerate(np.broadcast_to(output_size, len(x.shape) - 2), 1))
        ):
            ends = np.arange(size + 1) * x.shape[axis]
            starts, stops = ends[:-1, None] // size, -(-ends[1:, None] // size)
            places = np.minimum(starts + np.arange((stops - starts).max()), stops - 1)
            windows = ops.take(x, places.astype("int32"), axis)
            first = ops.argmax(windows, axis + 1, keepdims=True)
            x = ops.squeeze(ops.take_along_axis(windows, first, axis + 1), axis + 1)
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
