"""Checks on sizes that a graph knows only when it runs.

XLA ignores assertions, but a bad reshape fails everywhere, and quotes its name.
"""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Plugin, Tensor

from multigrad_tensorflow.host import under_xla


class TensorFlowSizes(Plugin):
    def reshape_gradient(
        self, gradient: Tensor, shape: Sequence[Any], summable: Sequence[Sequence[Any]], label: str
    ) -> Tensor:
        target, actual = _vector(shape), tf.shape(gradient)
        allowed = [target] if len(shape) == gradient.shape.rank else []
        if summable:
            allowed += map(_vector, summable)
            axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=target, s1=actual)
            gradient = tf.reduce_sum(gradient, axes)
        if summable or _static(shape).count(None) > 1:
            target = tf.where(
                tf.reduce_any(tf.reduce_all(tf.stack(allowed) == actual, axis=1)), target, -2
            )
        return tf.ensure_shape(tf.reshape(gradient, target, _name(label)), _static(shape))

    def ensure_shapes(
        self, tensors: Sequence[Tensor], shapes: Sequence[Sequence[Any]], message: str
    ) -> list[Tensor]:
        found, wanted = [tf.shape(x) for x in tensors], [_vector(shape) for shape in shapes]
        fits = tf.reduce_all(tf.concat(found, 0) == tf.concat(wanted, 0))
        if under_xla():
            pairs = zip(tensors, wanted, strict=True)
            checked = [
                tf.reshape(x, tf.where(fits, shape, -2), _name(message)) for x, shape in pairs
            ]
        else:
            # The raw op, as the wrapper adds a costly branch.
            check = tf.raw_ops.Assert(
                condition=fits, data=[message, "Shapes:", *found, "against", *wanted]
            )
            with tf.control_dependencies([check]):
                checked = [tf.identity(x) for x in tensors]
        for x, shape in zip(checked, shapes, strict=True):
            x.set_shape(_static(shape))
        return checked


def _vector(shape: Sequence[Any]) -> Tensor:
    return tf.convert_to_tensor(list(shape), tf.int32)


def _static(shape: Sequence[Any]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]


def _name(message: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", message)
