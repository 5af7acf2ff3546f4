"""Sizes that a graph knows only when it runs, and files that turn each variable into a constant."""

import contextlib
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import FrozenFile, Plugin, Tensor

from multigrad_tensorflow.converter import converting

_ONNX = FrozenFile("an ONNX file", "tf_saved_model", is_onnx=True)
_FILES = {
    "keras.src.export.onnx": _ONNX,
    "tf2onnx.convert": _ONNX,
    "keras.src.export.openvino": FrozenFile("an OpenVINO file", "tf_saved_model"),
}


def frozen_file() -> FrozenFile | None:
    return None if tf.executing_eagerly() else FrozenFile.being_written(_FILES)


def is_converting() -> bool:
    return (file := frozen_file()) is not None and file.is_onnx


def exportable(label: str) -> contextlib.AbstractContextManager[Any]:
    """A block that an ONNX file holds faithfully, or else refuses under this label."""
    return converting(label) if is_converting() else contextlib.nullcontext()


def under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


class TensorFlowExports(Plugin):
    frozen_file = staticmethod(frozen_file)

    def ensure_shapes(
        self,
        tensors: Sequence[Tensor],
        shapes: Sequence[Sequence[Any]],
        message: str,
        compare: Callable[[Any, Any], Any] = operator.eq,
    ) -> list[Tensor]:
        """XLA and converters drop assertions, but a bad reshape fails everywhere, and quotes its name."""
        found = [tf.shape(x) for x in tensors]
        wanted = [tf.convert_to_tensor(list(shape), tf.int32) for shape in shapes]
        fits = tf.reduce_all(compare(tf.concat(found, 0), tf.concat(wanted, 0)))
        if frozen_file():
            triples = zip(tensors, found, wanted, strict=True)
            checked = [tf.reshape(x, tf.where(compare(a, b), a, -2)) for x, a, b in triples]
        elif under_xla():
            name, pairs = re.sub("[^A-Za-z0-9]+", "_", message), zip(tensors, found, strict=True)
            checked = [tf.reshape(x, tf.where(fits, shape, -2), name) for x, shape in pairs]
        else:
            # The raw op, as the wrapper adds a costly branch.
            check = tf.raw_ops.Assert(
                condition=fits, data=[message, "Shapes:", *found, "against", *wanted]
            )
            with tf.control_dependencies([check]):
                checked = [tf.identity(x) for x in tensors]
        for x, shape in zip(checked, shapes, strict=True):
            if compare is operator.eq:
                x.set_shape([size if isinstance(size, int) else None for size in shape])
        return checked
