"""Repairs of resizing, colours and edges. Those that take `ops` also run in a pipeline on another backend."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.keras_internals import standardize_data_format
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of
from multigrad.random.libraries import Library
from multigrad.stock.kinks import Proceed, for_floats
from multigrad.stock.reductions import with_channels_last


def on_batch(
    function: Callable[[Tensor], Tensor], images: Any, data_format: str | None, ops: Library = ops
) -> Tensor:
    """Calls a function of float32 or float64 images, shaped (batch, height, width, channels)."""
    images = ops.convert_to_tensor(images)
    dtype, is_single = dtype_of(images), len(images.shape) == 3
    batch = ops.cast(
        images[None] if is_single else images, dtype if dtype == "float64" else "float32"
    )
    result = with_channels_last(function, batch, data_format, ops)
    if "int" in dtype:
        result = ops.clip(ops.round(result), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return ops.cast(result[0] if is_single else result, dtype)


def rank(x: Any) -> int:
    return len(x.shape) if hasattr(x, "shape") else np.ndim(x)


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
    """Computes bicubic resizing, and bilinear in float64, as a matrix product along each axis."""
    is_wide = interpolation == "bilinear" and keras.config.floatx() == "float64"
    is_valid = (
        rank(images) in (3, 4) and len(size) == 2 and options.get("fill_mode") in (None, "constant")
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

    return on_batch(resized, images, options.get("data_format"), ops)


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

    return on_batch(convert, images, data_format) if rank(images) in (3, 4) else proceed(images)


@for_floats
def rgb_to_hsv(proceed: Proceed, images: Tensor, data_format: str | None = None) -> Tensor:
    def convert(batch: Tensor) -> Tensor:
        (red, green, blue), value = ops.unstack(batch, 3, axis=-1), ops.max(batch, axis=-1)
        spread = value - ops.min(batch, axis=-1)
        turn = ops.where(ops.equal(value, green), blue - red + 2 * spread, red - green + 4 * spread)
        turn = ops.where(ops.equal(value, red), green - blue, turn)
        hue = _ratio(ops.where(turn < 0, turn + 6 * spread, turn), 6 * spread)
        return ops.stack([hue, _ratio(spread, value), value], axis=-1)

    return on_batch(convert, images, data_format) if rank(images) in (3, 4) else proceed(images)


def _ratio(x: Tensor, y: Tensor) -> Tensor:
    return ops.where(y > 0, x / ops.where(y > 0, y, 1), 0)


def sobel_edges(proceed: Proceed, images: Any, data_format: str | None = None) -> Tensor:
    """Pads the image with zeros, where TensorFlow would mirror it."""
    is_last = standardize_data_format(data_format) == "channels_last"
    borders = (0, 1, 1, 0) if is_last else (0, 0, 1, 1)
    edges = proceed(ops.pad(images, [(each, each) for each in borders]), data_format=data_format)
    return edges[tuple(slice(1, -1) if each else slice(None) for each in borders)]
