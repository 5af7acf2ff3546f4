"""Exports that turn each variable into a constant, such as Keras's to ONNX, by jax2onnx."""

# mypy: disable-error-code="safe-super"

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
from multigrad.extend import Plugin, Rule, Tensor, is_building
from multigrad.extend._bundled import (
    BACKEND_OPS,
    RANDOM_IN_ONNX,
    Interception,
    callers,
    draw_refusal,
    frozen_state_refusal,
)

_ONNX = "an ONNX file"
_FILES = {
    "keras.src.export.onnx": _ONNX,
    "jax2onnx.user_interface": _ONNX,
    "keras.src.export.xla_saved_model_archive": "an XLA SavedModel",
}
_REMEDY = " Or export with `format='tf_saved_model'`, which keeps the variables."
_KERAS_FORI_LOOP = Interception((BACKEND_OPS.core, "fori_loop"))
_KERAS_SOLVE = Interception((BACKEND_OPS.linalg, "solve"))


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
            raise NotImplementedError(frozen_state_refusal(label, file) + _REMEDY)
        super().write_state(label, variables, values)

    def check_draw(self, label: str, seed: keras.Variable) -> None:
        if file := frozen_file():
            raise NotImplementedError(draw_refusal(label, file) + _REMEDY)
        super().check_draw(label, seed)

    def run_elementwise(
        self, function: Callable[..., Sequence[Tensor]], vector: Tensor, shared: Tensor
    ) -> Sequence[Tensor]:
        if _is_converting():
            raise NotImplementedError(RANDOM_IN_ONNX)
        return super().run_elementwise(function, vector, shared)

    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not _is_converting():
            return super().custom_vjp(rule, inputs)
        refuse = functools.partial(_refuse_solve, rule.name)
        with _KERAS_FORI_LOOP.by(_as_while_loop), _KERAS_SOLVE.by(refuse):
            return super().custom_vjp(rule, inputs)

    def fold_columns(
        self, body: Callable[..., Any], carry: Any, matrix: Tensor, size: int
    ) -> tuple[Any, Tensor | None]:
        if _is_converting():  # Unrolled, as the body of jax2onnx's `fori_loop` can't be a closure.
            return Plugin.fold_columns(self, body, carry, matrix, size)
        return super().fold_columns(body, carry, matrix, size)

    def require_at_most(self, size: Any, limit: int, message: str) -> None:
        # jax2onnx has no assertions. The rows that the caller then gathers are out of range there.
        if not jax.export.is_symbolic_dim(size) or frozen_file() != _ONNX:
            super().require_at_most(size, limit, message)


def _is_converting() -> bool:
    """Every call of an op asks, so the stack is read only once the converter has been imported."""
    return "jax2onnx" in sys.modules and frozen_file() == _ONNX


def _as_while_loop(_: Any, lower: Any, upper: Any, body: Callable[..., Any], start: Any) -> Any:
    """jax2onnx's `fori_loop` takes only constant bounds."""
    return jax.lax.while_loop(
        lambda now: now[0] < upper, lambda now: (now[0] + 1, body(*now)), (lower, start)
    )[1]


def _refuse_solve(name: str, *_: Any) -> None:
    """jax2onnx would fail once the trace is over, and name only a primitive."""
    raise NotImplementedError(
        f"Op {name!r} can't be exported to ONNX from JAX, because jax2onnx can't convert its "
        "`ops.solve`. Export with `format='tf_saved_model'`."
    )
