"""Repairs of `keras.ops.image`. Those that take `ops` also run in a pipeline on another backend."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_float
from multigrad.random.libraries import Library
from multigrad.random.streams import converted
from multigrad.stock.kinks import Proceed, for_floats
from multigrad.stock.reductions import with_channels_last

_FILLS = ("constant", "nearest", "wrap", "mirror", "reflect")


def _on_batch(
    function: Callable[[Tensor], Tensor], images: Any, data_format: str | None, ops: Library = ops
) -> Tensor:
    """Calls a function of float32 or float64 images, shaped (batch, height, width, channels)."""
    images = ops.convert_to_tensor(images)
    dtype, is_single = dtype_of(images), len(images.shape) == 3
    batch = ops.cast(
        images[None] if is_single else images, dtype if dtype == "float64" else "float32"
    )
    result = with_channels_last(function, batch, data_format, ops)
    if not is_float(dtype):
        result = ops.clip(ops.round(result), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return ops.cast(result[0] if is_single else result, dtype)


def _rank(x: Any) -> int:
    return len(x.shape) if hasattr(x, "shape") else np.ndim(x)


def _can_sample(images: Any, interpolation: str, fill_mode: str) -> bool:
    """Otherwise, Keras's own function has the error."""
    return (
        _rank(images) in (3, 4) and interpolation in ("nearest", "bilinear") and fill_mode in _FILLS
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
    if not _can_sample(images, interpolation, fill_mode) or _rank(transform) not in (1, 2):
        return proceed(images, transform, interpolation, fill_mode, fill_value, data_format)

    def warp(batch: Tensor) -> Tensor:
        entries = (converted(ops, each, dtype_of(batch)) for each in (transform, fill_value))
        if ops is keras.ops:
            return _compiled_warp(interpolation, fill_mode)(batch, *entries)
        return _warp(ops, interpolation, fill_mode, batch, *entries)

    return _on_batch(warp, images, data_format, ops)


@functools.cache
def _compiled_warp(interpolation: str, fill_mode: str) -> Callable[..., Tensor]:
    """Keras compiles no model that has a layer which warps."""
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
) -> Tensor:
    if not _can_sample(images, interpolation, fill_mode):
        return proceed(
            images, alpha, sigma, interpolation, fill_mode, fill_value, seed, data_format
        )

    def warp(batch: Tensor) -> Tensor:
        noise = keras.random.normal((*ops.shape(batch)[:3], 2), 0, sigma, dtype_of(batch), seed)
        size = int(6 * sigma) | 1
        moves = alpha * ops.image.gaussian_blur(
            noise, (size, size), (sigma, sigma), "channels_last"
        )
        y, x = _grid(ops, batch)
        return _sample(
            ops, batch, y + moves[..., 0], x + moves[..., 1], interpolation, fill_mode, fill_value
        )

    return _on_batch(warp, images, data_format)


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


def resize(
    proceed: Proceed,
    images: Any,
    size: Any,
    interpolation: str = "bilinear",
    antialias: bool = False,
    *,
    ops: Library = ops,
    **options: Any,
) -> Tensor:
    """Bicubic, and bilinear in float64, are a matrix for each axis, whose rows sum to 1."""
    is_wide = interpolation == "bilinear" and keras.config.floatx() == "float64"
    is_valid = (
        _rank(images) in (3, 4)
        and len(size) == 2
        and options.get("fill_mode") in (None, "constant")
    )
    is_valid &= not (options.get("crop_to_aspect_ratio") and options.get("pad_to_aspect_ratio"))
    if not is_valid or (interpolation != "bicubic" and not is_wide):
        return proceed(images, size, interpolation=interpolation, antialias=antialias, **options)

    def resized(batch: Tensor) -> Tensor:
        batch, dtype = _at_aspect_ratio(ops, batch, size, **options), dtype_of(batch)
        for axis, product in ((1, "oh,bhwc->bowc"), (2, "ow,bhwc->bhoc")):
            old, new = ops.shape(batch)[axis], size[axis - 1]
            step = ops.cast(old, dtype) / ops.cast(new, dtype)
            centers, places = (ops.cast(ops.arange(n), dtype) + 0.5 for n in (new, old))
            gap = ops.abs(centers[:, None] * step - places) / (
                ops.maximum(step, 1.0) if antialias else 1
            )
            weights = ops.maximum(1 - gap, 0.0) if is_wide else _cubic(ops, gap)
            batch = ops.einsum(product, weights / ops.sum(weights, axis=1, keepdims=True), batch)
        return batch

    return _on_batch(resized, images, options.get("data_format"), ops)


def _cubic(ops: Library, gap: Tensor) -> Tensor:
    """Keys's kernel, with a = −0.5."""
    far = ops.where(gap < 2, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2, 0.0)
    return ops.where(gap < 1, (1.5 * gap - 2.5) * gap * gap + 1, far)


def _at_aspect_ratio(
    ops: Library,
    batch: Tensor,
    size: Any,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_value: float = 0.0,
    **_: Any,
) -> Tensor:
    _, height, width, _ = ops.shape(batch)
    rows, columns = width * size[0] // size[1], height * size[1] // size[0]
    most = max if isinstance(height, int) and isinstance(width, int) else ops.maximum
    if crop_to_aspect_ratio:
        lost_rows, lost_columns = most(height - most(rows, 1), 0), most(width - most(columns, 1), 0)
        top, left = lost_rows // 2, lost_columns // 2
        return batch[:, top : top + height - lost_rows, left : left + width - lost_columns]
    if pad_to_aspect_ratio:
        top, left = most(rows - height, 0) // 2, most(columns - width, 0) // 2
        return ops.pad(
            batch, [(0, 0), (top, top), (left, left), (0, 0)], constant_values=fill_value
        )
    return batch


@for_floats
def hsv_to_rgb(proceed: Proceed, images: Tensor, data_format: str | None = None) -> Tensor:
    def convert(batch: Tensor) -> Tensor:
        hue, saturation, value = ops.split(batch, 3, axis=-1)
        distances = [ops.abs(6 * ops.mod(hue, 1.0) - center) for center in (3, 2, 4)]
        pure = ops.concatenate([distances[0] - 1, 2 - distances[1], 2 - distances[2]], axis=-1)
        return (1 - saturation + saturation * ops.clip(pure, 0.0, 1.0)) * value

    return _on_batch(convert, images, data_format) if _rank(images) in (3, 4) else proceed(images)


@for_floats
def rgb_to_hsv(proceed: Proceed, images: Tensor, data_format: str | None = None) -> Tensor:
    def convert(batch: Tensor) -> Tensor:
        (red, green, blue), value = ops.unstack(batch, 3, axis=-1), ops.max(batch, axis=-1)
        spread = value - ops.min(batch, axis=-1)
        turn = ops.where(ops.equal(value, green), blue - red + 2 * spread, red - green + 4 * spread)
        turn = ops.where(ops.equal(value, red), green - blue, turn)
        hue = _ratio(ops.where(turn < 0, turn + 6 * spread, turn), 6 * spread)
        return ops.stack([hue, _ratio(spread, value), value], axis=-1)

    return _on_batch(convert, images, data_format) if _rank(images) in (3, 4) else proceed(images)


def _ratio(x: Tensor, y: Tensor) -> Tensor:
    return ops.where(y > 0, x / ops.where(y > 0, y, 1), 0)


def sobel_edges(proceed: Proceed, images: Any, data_format: str | None = None) -> Tensor:
    """Zeros lie beyond the edge."""
    is_last = (data_format or keras.config.image_data_format()) == "channels_last"
    borders = (0, 1, 1, 0) if is_last else (0, 0, 1, 1)
    edges = proceed(ops.pad(images, [(each, each) for each in borders]), data_format=data_format)
    return edges[tuple(slice(1, -1) if each else slice(None) for each in borders)]
