"""Repairs of warps. Those that take `ops` also run in a pipeline on another backend."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, may_equal
from multigrad.random.draws import normal
from multigrad.random.libraries import Library
from multigrad.random.streams import converted
from multigrad.stock.images import on_batch, rank
from multigrad.stock.kinks import Proceed
from multigrad.stock.seeds import keras_seed

_FILLS = ("constant", "nearest", "wrap", "mirror", "reflect")
_WIDEST_BLUR = 4096


def _can_sample(images: Any, interpolation: str, fill_mode: str) -> bool:
    """Whether the arguments are valid. If not, the caller lets Keras's own function raise the error."""
    return (
        rank(images) in (3, 4) and interpolation in ("nearest", "bilinear") and fill_mode in _FILLS
    )


def affine_transform(
    proceed: Proceed,
    images: Any,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
    *,
    ops: Library = ops,
) -> Tensor:
    shape = tuple(transform.shape) if hasattr(transform, "shape") else np.shape(transform)
    if not _can_sample(images, interpolation, fill_mode) or len(shape) not in (1, 2):
        return proceed(images, transform, interpolation, fill_mode, fill_value, data_format)

    def warp(batch: Tensor) -> Tensor:
        count = batch.shape[0]
        if not any(may_equal(shape, each) for each in ((8,), (1, 8), (count, 8))):
            raise ValueError(f"`transform` must have shape (8,) or ({count}, 8), not {shape}.")
        entries = (converted(ops, each, dtype_of(batch)) for each in (transform, fill_value))
        if ops is keras.ops:
            return _compiled_warp(interpolation, fill_mode)(batch, *entries)
        return _warp(ops, interpolation, fill_mode, batch, *entries)

    return on_batch(warp, images, data_format, ops)


@functools.cache
def _compiled_warp(interpolation: str, fill_mode: str) -> Callable[..., Tensor]:
    """Returns a compiled warp, since Keras doesn't compile a model that has a warping layer."""
    return plugin().compile(functools.partial(_warp, ops, interpolation, fill_mode), "small steps")


def _warp(
    ops: Library, interpolation: str, fill_mode: str, batch: Tensor, transform: Tensor, fill: Tensor
) -> Tensor:
    a, (y, x) = ops.reshape(transform, (-1, 8, 1, 1)), _grid(ops, batch)
    depth = a[:, 6] * x + a[:, 7] * y + 1
    rows, columns = ((a[:, i] * x + a[:, i + 1] * y + a[:, i + 2]) / depth for i in (3, 0))
    return _sample(ops, batch, rows, columns, interpolation, fill_mode, fill)


def perspective_transform(
    proceed: Proceed,
    images: Any,
    start_points: Any,
    end_points: Any,
    interpolation: str = "bilinear",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    points = [
        ops.convert_to_tensor(each, keras.config.floatx()) for each in (start_points, end_points)
    ]
    if any(each.shape[-2:] != (4, 2) or len(each.shape) > 3 for each in points):
        return proceed(images, *points, interpolation, fill_value, data_format)
    (u, v), (x, y) = (ops.unstack(ops.reshape(each, (-1, 4, 2)), axis=2) for each in points)
    one, zero = ops.ones_like(x), ops.zeros_like(x)
    # The transform takes each end point (x, y) to its start point (u, v).
    equations = (
        [x, y, one, zero, zero, zero, -u * x, -u * y],
        [zero, zero, zero, x, y, one, -v * x, -v * y],
    )
    matrix = ops.concatenate([ops.stack(each, axis=2) for each in equations], axis=1)
    transform = ops.solve(matrix, ops.concatenate([u, v], axis=1)[..., None])[..., 0]
    return ops.image.affine_transform(
        images, transform, interpolation, "constant", fill_value, data_format
    )


def elastic_transform(
    proceed: Proceed,
    images: Any,
    alpha: float = 20.0,
    sigma: float = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: float = 0.0,
    seed: Any = None,
    data_format: str | None = None,
    *,
    ops: Library = ops,
) -> Tensor:
    if not _can_sample(images, interpolation, fill_mode):
        return proceed(
            images, alpha, sigma, interpolation, fill_mode, fill_value, seed, data_format
        )

    def warp(batch: Tensor) -> Tensor:
        dtype, (y, x) = dtype_of(batch), _grid(ops, batch)
        width, size = (converted(ops, each, dtype) for each in (sigma, alpha))
        noise = normal((*ops.shape(batch)[:3], 2), dtype=dtype, seed=keras_seed(seed, ops))

        def bell(gap: Tensor) -> Tensor:
            """A kernel of about 6σ, in a form that needs no size until it runs."""
            return ops.where(
                ops.abs(gap) <= ops.floor(3 * width), ops.exp(-((gap / width) ** 2) / 2), 0.0
            )

        total = ops.sum(bell(ops.cast(ops.arange(-_WIDEST_BLUR, _WIDEST_BLUR), dtype)))
        noise = ops.einsum("oh,bhwc->bowc", bell(y - y[:, 0]) / total, noise)
        moves = ops.einsum("ow,bhwc->bhoc", bell(x[:, None] - x) / total, noise) * size * width
        rows, columns = y + moves[..., 0], x + moves[..., 1]
        return _sample(
            ops, batch, rows, columns, interpolation, fill_mode, converted(ops, fill_value, dtype)
        )

    return on_batch(warp, images, data_format, ops)


def _grid(ops: Library, batch: Tensor) -> tuple[Tensor, Tensor]:
    y, x = (ops.cast(ops.arange(size), dtype_of(batch)) for size in ops.shape(batch)[1:3])
    return y[:, None], x


def _sample(
    ops: Library,
    batch: Tensor,
    rows: Tensor,
    columns: Tensor,
    interpolation: str,
    fill_mode: str,
    fill: Any,
) -> Tensor:
    """Reads the images at these places, which are shaped (batch or 1, height, width)."""
    count, height, width, channels = ops.shape(batch)
    if batch.shape[0] == 0:
        return batch
    pixels, first = (
        ops.reshape(batch, (-1, channels)),
        ops.arange(count, dtype="int32")[:, None, None] * height,
    )
    taps = functools.partial(_taps, ops, interpolation == "nearest", fill_mode)
    lines = [((first + row) * width, *rest) for row, *rest in taps(rows, height)]
    terms = []
    for (line, a, has_row), (column, b, has_column) in itertools.product(
        lines, taps(columns, width)
    ):
        read = ops.take(pixels, line + column, axis=0)
        if fill_mode == "constant":
            read = ops.where((has_row & has_column)[..., None], read, fill)
        terms.append((a * b)[..., None] * read)
    return ops.reshape(sum(terms[1:], terms[0]), ops.shape(batch))


def _taps(ops: Library, is_nearest: bool, fill_mode: str, place: Tensor, size: Any) -> list[Any]:
    """The indices to read along one axis, each with its weight and whether it lies in the image."""
    if is_nearest:
        taps = [
            (
                ops.cast(ops.sign(place) * ops.floor(ops.abs(place) + 0.5), "int32"),
                ops.ones_like(place),
            )
        ]
    else:
        below = ops.floor(place)
        index = ops.cast(below, "int32")
        taps = [(index, 1 - (place - below)), (index + 1, place - below)]
    return [(_folded(ops, i, size, fill_mode), weight, (i >= 0) & (i < size)) for i, weight in taps]


def _folded(ops: Library, index: Tensor, size: Any, fill_mode: str) -> Tensor:
    if fill_mode == "wrap":
        return index % size
    if fill_mode == "reflect":
        index = index % (2 * size)
        return ops.minimum(index, 2 * size - 1 - index)
    if fill_mode == "mirror":
        index = index % ops.maximum(2 * size - 2, 1)
        return ops.minimum(index, 2 * size - 2 - index)
    return ops.clip(index, 0, size - 1)


def map_coordinates(
    proceed: Proceed, inputs: Any, coordinates: Any, order: int, *args: Any, **kwargs: Any
) -> Tensor:
    return proceed(inputs, coordinates if order else ops.round(coordinates), order, *args, **kwargs)
