"""Exports that turn each variable into a constant, such as Keras's to ONNX, by jax2onnx."""

from collections.abc import Sequence
from typing import Any

import jax
import keras
from multigrad.extend import Plugin, Tensor, is_building, state_refusal
from multigrad.extend._bundled import callers, draw_refusal

_ONNX = "an ONNX file"
_FILES = {
    "keras.src.export.onnx": _ONNX,
    "jax2onnx.user_interface": _ONNX,
    "keras.src.export.xla_saved_model_archive": "an XLA SavedModel",
}
_REMEDY = " Or export with `format='tf_saved_model'`, which keeps the variables."


def frozen_file() -> str | None:
    """The kind of file that the model is being traced for. Only the call stack tells."""
    if is_building():
        return None
    modules = (frame.f_globals.get("__name__") for frame in callers())
    return next((_FILES[name] for name in modules if name in _FILES), None)


class JaxExports(Plugin):
    """It comes first among the plugin's parts, and passes on what it doesn't refuse."""

    def write_state(
        self, label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]
    ) -> None:
        if file := frozen_file():
            raise NotImplementedError(state_refusal(label, file) + _REMEDY)
        super().write_state(label, variables, values)

    def check_draw(self, label: str, seed: keras.Variable) -> None:
        if file := frozen_file():
            raise NotImplementedError(draw_refusal(label, file) + _REMEDY)
        super().check_draw(label, seed)

    def require_at_most(self, size: Any, limit: int, message: str) -> None:
        # jax2onnx has no assertions. The rows that the caller then gathers are out of range there.
        if not jax.export.is_symbolic_dim(size) or frozen_file() != _ONNX:
            super().require_at_most(size, limit, message)
