"""Two image kernels in plain operations, for where they are differentiated.

TensorFlow gives `hsv_to_rgb` no gradient. For a warp it gives none by the transform, and by the image
the inverse warp, which is not the transpose. A tape drops inputs that the true gradients need, so the
forward is replaced.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from multigrad.extend import Tensor
from tensorflow.python.eager.record import should_record_backprop

from multigrad_tensorflow.hooks import HSV_TO_RGB, WARPS


@contextlib.contextmanager
def with_differentiable_images() -> Iterator[None]:
    """A block in which both have true derivatives. Data that no tape tracks keeps the kernels."""
    graph = tf.compat.v1.get_default_graph()

    def choose(
        plain: Callable[..., Tensor], kernel: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, tf.Tensor)]
        # In the body of a loop or a function, a tape can't tell yet.
        is_data = tf.compat.v1.get_default_graph() is graph and not should_record_backprop(tensors)
        has_floats = tf.convert_to_tensor(args[0] if args else kwargs["images"]).dtype.is_floating
        return (plain if has_floats and not is_data else kernel)(*args, **kwargs)

    with (
        HSV_TO_RGB.by(functools.partial(choose, _hsv_to_rgb)),
        WARPS.by(functools.partial(choose, _warp)),
    ):
        yield


def _hsv_to_rgb(images: Tensor, name: str | None = None) -> Tensor:
    hue, saturation, value = tf.split(images, 3, axis=-1)
    distance = tf.abs(6 * hue - tf.constant([3, 2, 4], hue.dtype))
    pure = distance * tf.constant([1, -1, -1], hue.dtype) + tf.constant([-1, 2, 2], hue.dtype)
    return (1 - saturation + saturation * tf.clip_by_value(pure, 0, 1)) * value


def _warp(
    images: Tensor,
    transforms: Tensor,
    output_shape: Tensor,
    fill_value: Any,
    interpolation: str,
    fill_mode: str = "CONSTANT",
    name: str | None = None,
) -> Tensor:
    images, height, width = tf.convert_to_tensor(images), output_shape[0], output_shape[1]
    x, y = (tf.cast(each, "float32") for each in tf.meshgrid(tf.range(width), tf.range(height)))
    a = tf.unstack(tf.convert_to_tensor(transforms, "float32")[:, :, None, None], 8, axis=1)
    depth = a[6] * x + a[7] * y + 1
    count, rows, columns, _ = tf.unstack(tf.shape(images), 4)
    taps = [
        _taps(tf.math.divide_no_nan(place, depth), size, interpolation, fill_mode)
        for place, size in (
            (a[3] * x + a[4] * y + a[5], rows),
            (a[0] * x + a[1] * y + a[2], columns),
        )
    ]
    fill = tf.cast(fill_value, images.dtype)
    pixels = tf.reshape(images - fill, (-1, tf.shape(images)[3]))
    first_rows, total = tf.range(count)[:, None, None] * rows, fill
    for (row, row_weight), (column, column_weight) in itertools.product(*taps):
        weight = tf.cast(tf.where(depth == 0, 0.0, row_weight * column_weight), images.dtype)
        total += weight[..., None] * tf.gather(pixels, (first_rows + row) * columns + column)
    return tf.ensure_shape(total, (images.shape[0], None, None, images.shape[3]))


def _taps(
    place: Tensor, size: Tensor, interpolation: str, fill_mode: str
) -> list[tuple[Tensor, Tensor]]:
    """The indices to read along one axis, each with its weight, which is zero outside the image."""
    length = tf.cast(size, place.dtype)
    place = _folded(place, length, fill_mode)
    if interpolation == "NEAREST":
        taps = [(tf.sign(place) * tf.floor(tf.abs(place) + 0.5), tf.ones_like(place))]
    else:
        below = tf.floor(place)
        taps = [(below, below + 1 - place), (below + 1, place - below)]
    return [
        (
            tf.cast(tf.clip_by_value(index, 0, length - 1), "int32"),
            tf.where((index >= 0) & (index < length), weight, 0.0),
        )
        for index, weight in taps
    ]


def _folded(place: Tensor, length: Tensor, fill_mode: str) -> Tensor:
    """Brings a coordinate into the image, exactly as the kernel does."""
    if fill_mode == "CONSTANT":
        return place
    is_before, is_beyond = place < 0, place > length - 1
    if fill_mode == "REFLECT":
        rest = place - 2 * length * tf.sign(place) * tf.floor(tf.abs(place) / (2 * length))
        before = tf.where(rest < -length, rest + 2 * length, -rest - 1)
        beyond = tf.where(rest >= length, 2 * length - rest - 1, rest)
        place = tf.where(is_before, before, tf.where(is_beyond, beyond, place))
    if fill_mode == "WRAP":
        turns = length * tf.floor(tf.abs(place) / tf.maximum(length - 1, 1))
        place += tf.where(is_before, turns + length, tf.where(is_beyond, -turns, 0.0))
    return tf.clip_by_value(place, 0, length - 1)
