"""Exports through a converter that turns each variable into a constant, such as tf2onnx."""

# mypy: disable-error-code="safe-super"

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Plugin, Pullback, Rule, Tensor
from multigrad.extend._bundled import (
    BACKEND_OPS,
    ONNX,
    FrozenFiles,
    Interception,
    file_being_written,
)

from multigrad_tensorflow.converter import converting

_FILES = {
    "keras.src.export.onnx": ONNX,
    "tf2onnx.convert": ONNX,
    "keras.src.export.openvino": "an OpenVINO file",
}
_KERAS_SCAN = Interception((BACKEND_OPS.core, "scan"))


def frozen_file() -> str | None:
    return None if tf.executing_eagerly() else file_being_written(_FILES)


class TensorFlowExports(FrozenFiles):
    _format_with_variables = "tf_saved_model"
    _frozen_file = staticmethod(frozen_file)

    def exportable(self, label: str) -> contextlib.AbstractContextManager[Any]:
        return converting(label) if frozen_file() == ONNX else super().exportable(label)

    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if frozen_file() != ONNX:
            return super().custom_vjp(rule, inputs)
        with converting(f"Op {rule.name!r}"), _KERAS_SCAN.by(self._convertible_scan):
            return super().custom_vjp(rule, inputs)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        with self.exportable("A derivative inside the model"):
            return super().vjp(function, primals)

    def vmap(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        at_once: int | None = None,
    ) -> Sequence[Tensor]:
        with self.exportable("`multigrad.vmap`"):
            return super().vmap(function, inputs, at_once)

    def scan(
        self, body: Callable[..., Any], carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        with self.exportable("`multigrad.Recurrent`"):
            return super().scan(body, carry, xs)

    def fold_columns(
        self, body: Callable[..., Any], carry: Any, matrix: Tensor, size: int
    ) -> tuple[Any, Tensor | None]:
        if (
            frozen_file()
        ):  # Unrolled, as tf2onnx fails on a loop with a `TensorArray` that stays empty.
            return Plugin.fold_columns(self, body, carry, matrix, size)
        return super().fold_columns(body, carry, matrix, size)

    def ensure_shapes(
        self, tensors: Sequence[Tensor], shapes: Sequence[Sequence[Any]], message: str
    ) -> list[Tensor]:
        checked = super().ensure_shapes(tensors, shapes, message)
        return list(map(_fails_unless_shaped, tensors, shapes)) if frozen_file() else checked

    def _convertible_scan(
        self, proceed: Callable[..., Any], f: Any, init: Any, xs: Any, length: Any, **options: Any
    ) -> Any:
        """`keras.ops.scan` keeps its carry in a `TensorArray`, on which tf2onnx fails."""
        if not (tf.is_tensor(init) and tf.is_tensor(xs)) or options["reverse"]:
            return proceed(f, init, xs, length, **options)

        def body(carry: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            new, y = f(*carry, *slices)
            return [new], [tf.zeros_like(new) if y is None else y]

        (last,), (ys,) = self.scan(body, [init], [xs])
        return last, ys


def _fails_unless_shaped(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """A converter drops assertions, but keeps a bad reshape."""
    wanted = tf.convert_to_tensor(list(shape), tf.int32)
    checked = tf.reshape(x, tf.where(tf.shape(x) == wanted, wanted, -2))
    checked.set_shape([size if isinstance(size, int) else None for size in shape])
    return checked
