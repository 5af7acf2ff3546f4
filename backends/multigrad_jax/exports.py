"""Exports that turn each variable into a constant, such as Keras's to ONNX, by jax2onnx."""

# mypy: disable-error-code="safe-super"

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from multigrad.extend import Plugin, Rule, Tensor
from multigrad.extend._bundled import (
    BACKEND_OPS,
    ONNX,
    FrozenFiles,
    Interception,
    file_being_written,
)

_FILES = {
    "keras.src.export.onnx": ONNX,
    "jax2onnx.user_interface": ONNX,
    "keras.src.export.xla_saved_model_archive": "an XLA SavedModel",
}
_KERAS_FORI_LOOP = Interception((BACKEND_OPS.core, "fori_loop"))
_KERAS_SOLVE = Interception((BACKEND_OPS.linalg, "solve"))


def frozen_file() -> str | None:
    return file_being_written(_FILES)


class JaxExports(FrozenFiles):
    _format_with_variables = "tf_saved_model"
    _frozen_file = staticmethod(frozen_file)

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
        if not jax.export.is_symbolic_dim(size) or frozen_file() != ONNX:
            super().require_at_most(size, limit, message)


def _is_converting() -> bool:
    """Every call of an op asks, so the stack is read only once the converter has been imported."""
    return "jax2onnx" in sys.modules and frozen_file() == ONNX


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
