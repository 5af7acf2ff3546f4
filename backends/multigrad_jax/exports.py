"""Exports: sizes that are symbols, and files that turn each variable into a constant, such as ONNX."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

# Only this private check is carried into an export.
from jax._src.export.shape_poly import shape_assertion
from multigrad.extend import FrozenFile, Plugin, Rule, Tensor, Unsupported

from multigrad_jax.hooks import COUNTED_LOOPS, SOLVES

_ONNX = FrozenFile("an ONNX file", "tf_saved_model", is_onnx=True)
_XLA = FrozenFile("an XLA SavedModel", "tf_saved_model", has_factorizations=True)
_FILES = {
    "keras.src.export.onnx": _ONNX,
    "jax2onnx.user_interface": _ONNX,
    "keras.src.export.xla_saved_model_archive": _XLA,
}


class JaxExports(Plugin):
    def frozen_file(self) -> FrozenFile | None:
        return FrozenFile.being_written(_FILES)

    def ensure_shapes(
        self,
        tensors: Sequence[Tensor],
        shapes: Sequence[Sequence[Any]],
        message: str,
        compare: Callable[[Any, Any], Any] = operator.eq,
    ) -> list[Tensor]:
        for x, shape in zip(tensors, shapes, strict=True):
            if not any(map(jax.export.is_symbolic_dim, x.shape)):
                super().ensure_shapes([x], [shape], message, compare)
            elif not is_converting(self):  # jax2onnx has no assertions.
                pairs = zip(x.shape, shape, strict=True)
                fits = [compare(jnp.asarray(size), jnp.asarray(wanted)) for size, wanted in pairs]
                require_in_export(functools.reduce(jnp.logical_and, fits), message)
        return list(tensors)


def require_in_export(condition: Any, message: str) -> None:
    """Adds an assertion to an export. `condition` may depend on symbolic sizes, but not on values."""
    template = message.replace("{", "(").replace("}", ")")
    shape_assertion(jnp.asarray(condition), error_message=template)


def is_saving_gradients() -> bool:
    """Whether a SavedModel is being written, which traces every gradient before anyone asks for it."""
    context = sys.modules.get("tensorflow.python.saved_model.save_context")
    return context is not None and context.in_save_context()


def is_converting(plugin: Plugin) -> bool:
    """Whether jax2onnx is tracing. Each op call asks, so the stack is read only once that is imported."""
    file = plugin.frozen_file() if "jax2onnx" in sys.modules else None
    return file is not None and file.is_onnx


def convertible(rule: Rule) -> Rule:
    """The rule, with a forward that jax2onnx can convert, or else refuses by name."""

    def refuse_solve(*_: object) -> NoReturn:
        raise Unsupported.of(
            "export",
            f"Op {rule.name!r} can't be exported to ONNX from JAX, because jax2onnx can't convert its "
            "`ops.solve`. Export with `format='tf_saved_model'`.",
        )

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        with COUNTED_LOOPS.by(_as_while_loop), SOLVES.by(refuse_solve):
            return rule.forward(inputs)

    return rule.but(forward=forward)


def _as_while_loop(_: object, lower: Any, upper: Any, body: Callable[..., Any], start: Any) -> Any:
    return jax.lax.while_loop(
        lambda now: now[0] < upper, lambda now: (now[0] + 1, body(*now)), (lower, start)
    )[1]
