"""What MLX is doing around the running code.

Its arrays are nodes of a graph, which `mx.grad` walks. Under `mx.compile` and `mx.vmap` the graph starts
from placeholders, and then has no values. MLX tells neither, so this module finds out.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Literal

import mlx.core as mx
from keras.src.backend.common.global_state import get_global_attribute
from keras_mlx.src.ops.core import UnboundedLoopError
from multigrad.extend import Unsupported, mode, noting

Trace = Literal["compile", "map", "shapes"]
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
    """Those that this plugin or Keras's trainer has opened. The user's own `mx.compile` doesn't show."""
    is_in_step = get_global_attribute("mlx_tracing_compiled_step")
    return mode().notes.get("traces", ("compile",) if is_in_step else ())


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

    def in_transform() -> bool:
        """Whether any of MLX's transforms is running. It then refuses a stray placeholder in other words."""
        try:
            evaluate(kept)
        except (ValueError, RuntimeError) as error:
            return isinstance(error, ValueError)
        raise AssertionError("MLX has computed a placeholder.")

    return in_transform


in_transform = _transform_detector()
