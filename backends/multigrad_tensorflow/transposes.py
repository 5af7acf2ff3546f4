"""Gradients of linear kernels for which TensorFlow's own fail, or can't be differentiated again."""

import functools
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from multigrad.extend import Tensor

GradientFunction = Callable[..., Any]

TRUE_TRANSPOSE = (
    "multigrad_transpose"  # Marks a custom gradient that is linear, with its true slope.
)

_CORNERS = ("align_corners", "half_pixel_centers")
_RESIZE_SETTINGS = {
    "ResizeBicubic": _CORNERS,
    "ResizeBilinear": _CORNERS,
    "ResizeNearestNeighbor": _CORNERS,
    "ScaleAndTranslate": ("kernel_type", "antialias"),
}


def _of_resize(stock: GradientFunction, op: tf.Operation, dy: Tensor) -> list[Tensor | None]:
    """The gradient of a resize is its transpose, whose own gradient is the resize again."""
    images, _, *others = op.inputs
    settings = {name: op.get_attr(name) for name in _RESIZE_SETTINGS[op.type]}
    settings |= dict(zip(("scale", "translation"), others, strict=False))
    # Some of the gradient kernels take no other dtype than that of the result.
    dx = tf.stop_gradient(stock(_with_input(op, tf.cast(images, dy.dtype)), dy)[0])
    kernel, size = getattr(tf.raw_ops, op.type), tf.shape(dy)[1:3]

    def resize(images: Tensor) -> Tensor:
        return kernel(images=images, size=size, **settings)

    with tf.name_scope(TRUE_TRANSPOSE):
        transposed = tf.custom_gradient(lambda _: (dx, resize))(dy)
    return [tf.cast(transposed, images.dtype), None, *[None] * len(others)]


def _of_real_fft(stock: GradientFunction, op: tf.Operation, dy: Tensor) -> list[Tensor | None]:
    """The kernel crops an input that is longer than it needs, and the stock gradient ignores that."""
    x, lengths = op.inputs
    used = tf.unstack(lengths, 2 if op.type.endswith("2D") else 1)
    if op.type.startswith("I"):
        used[-1] = used[-1] // 2 + 1
    cropped = x[(..., *(slice(size) for size in used))]
    dx = stock(_with_input(op, cropped), dy)[0]
    rest = tf.shape(x) - tf.shape(cropped)
    return [tf.ensure_shape(tf.pad(dx, tf.stack([0 * rest, rest], 1)), x.shape), None]


def _with_input(op: tf.Operation, first: Tensor) -> Any:
    """What a stock gradient function reads of the node, with another first input."""
    return types.SimpleNamespace(inputs=[first, *op.inputs[1:]], get_attr=op.get_attr)


TRANSPOSES: dict[str, GradientFunction] = {
    **dict.fromkeys(_RESIZE_SETTINGS, _of_resize),
    **dict.fromkeys(("RFFT", "RFFT2D", "IRFFT", "IRFFT2D"), _of_real_fft),
}
"""By the kernel's name. Each takes the stock gradient function first."""


def transposed(kernel: str, found: GradientFunction) -> GradientFunction:
    """The kernel's gradient function, given the stock one or that of an enclosing block."""
    is_mended = isinstance(found, functools.partial)
    return found if is_mended else functools.partial(TRANSPOSES[kernel], found)
