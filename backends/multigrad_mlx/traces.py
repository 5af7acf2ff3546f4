"""What MLX is doing around the running code.

Its arrays are nodes of a graph, which `mx.grad` walks. Under `mx.compile` and `mx.vmap` the graph starts
from placeholders, and then has no values. MLX tells neither, so this module finds out.
"""

import contextlib
from collections.abc import Callable
from typing import Literal

import mlx.core as mx
from keras.src.backend.common.global_state import get_global_attribute
from keras_mlx.src.ops.core import UnboundedLoopError, vectorized_map
from keras_mlx.src.random import _TRACING_COMPILED_STEP
from multigrad.extend import Unsupported, call_stack, mode, noting, running_loops

Trace = Literal["compile", "map", "shapes", "unknown"]
"""The last is the user's own `mx.compile`, `mx.vmap` or `mx.grad`, which nothing tells apart."""
_NO_VALUES = "Attempting to eval an array during function transformations"
_NO_BOUND = "needs `maximum_iterations` when it is traced"
_CANNOT = "which it can't do under `mx.compile` or `mx.vmap`"


class _NeedsValues(Unsupported, UnboundedLoopError):
    """Keras's trainer takes it for its own sign to warn, and to go on without `mx.compile`."""


def needs_values(what: str) -> Exception:
    """The error that abandons a trace."""
    kind = Unsupported if "retries_step" in mode().notes else _NeedsValues
    return kind.of(
        "compile",
        f"{what}, {_CANNOT}. Use `multigrad.jit` and `multigrad.vmap`, which run such code as it is, or "
        "`jit_compile=False`.",
    )


def is_our_request(error: Exception) -> bool:
    """Whether `needs_values` made it. Keras rebuilds an error from its message."""
    return _CANNOT in str(error)


def is_for_lack_of_values(error: Exception) -> bool:
    """Whether code that failed so in a trace may yet run outside one."""
    return is_our_request(error) or any(text in str(error) for text in (_NO_VALUES, _NO_BOUND))


def tracing(kind: Trace) -> contextlib.AbstractContextManager[None]:
    return noting(traces=(*open_traces(), kind))


def open_traces() -> tuple[Trace, ...]:
    """From the outermost inwards. A derivative is none, unless it is the user's own."""
    if (noted := mode().notes.get("traces")) is not None:
        return noted
    if in_compiled_step():
        return ("compile",)
    return ("unknown",) if _is_mlx_tracing() and not any(running_loops(None)) else ()


def in_transform() -> bool:
    """Whether any transform is running, derivatives included."""
    return "traces" in mode().notes or _is_mlx_tracing()


def in_compiled_step() -> bool:
    """Whether Keras's trainer is tracing its step."""
    return bool(get_global_attribute(_TRACING_COMPILED_STEP))


def in_keras_map() -> bool:
    return any(frame.f_code is vectorized_map.__code__ for frame in call_stack())


def has_values(*arrays: mx.array) -> bool:
    """Computes them, unless they depend on a placeholder."""
    try:
        mx.eval(arrays)
    except ValueError as error:
        if _NO_VALUES not in str(error):
            raise
        return False
    return True


def _transform_detector() -> Callable[[], bool]:
    kept, evaluate = list[mx.array](), mx.eval  # As it is before any hook.

    def abandon(placeholder: mx.array) -> None:
        kept.append(placeholder)
        raise StopIteration

    with contextlib.suppress(StopIteration):
        mx.vmap(abandon)(mx.array([0]))

    def is_tracing() -> bool:
        """In a transform, MLX refuses a stray placeholder in other words."""
        try:
            evaluate(kept)
        except (ValueError, RuntimeError) as error:
            return isinstance(error, ValueError)
        raise AssertionError("MLX has computed a placeholder.")

    return is_tracing


_is_mlx_tracing = _transform_detector()
