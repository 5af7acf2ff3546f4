"""What MLX is doing around the running code.

Its arrays are nodes of a graph, which `mx.grad` walks. Under `mx.compile` and `mx.vmap` the graph starts
from placeholders, and then has no values. MLX tells neither, so this module finds out.
"""

import contextlib
from collections.abc import Callable
from types import FrameType
from typing import Literal, TypeVar

import mlx.core as mx
from keras.src.backend.common.global_state import get_global_attribute
from keras_mlx.src import trainer
from keras_mlx.src.ops.core import UnboundedLoopError, vectorized_map
from keras_mlx.src.random import _TRACING_COMPILED_STEP
from multigrad.extend import Unsupported, call_stack, mode, noting

Trace = Literal["compile", "map", "shapes", "unknown"]
"""The last is the user's own `mx.compile`, `mx.vmap` or `mx.grad`, which nothing tells apart."""
NOTES = (
    "traces",  # See `open_traces`.
    "can_abandon",  # Whether `or_else` is waiting around the running code.
    "is_retaining",  # See `retention.py`.
    "primals",  # The arguments of all our open derivatives.
)
"""The mode's notes that tell of the present, even in a function that is run again."""
_NO_VALUES = "Attempting to eval an array during function transformations"
_OF_A_TRACE = (_NO_VALUES, "needs `maximum_iterations` when it is traced", "vmap]")
Result = TypeVar("Result")


class _Abandoned(BaseException):
    """Abandons a trace. Keras would wrap an `Exception`, and the user's code might catch one."""


class _NeedsValues(Unsupported, UnboundedLoopError):
    """A refusal that also makes Keras's trainer warn, and go on without `mx.compile`."""


def needs_values(what: str) -> BaseException:
    """Returns the signal that abandons our trace, or else the refusal for the user's own trace."""
    if mode().notes.get("can_abandon"):
        return _Abandoned()
    return _NeedsValues.of(
        "compile",
        f"{what}, which it can't do under `mx.compile` or `mx.vmap`. Use `multigrad.jit` and "
        "`multigrad.vmap`, which run such code as it is, or `jit_compile=False`.",
    )


def or_else(
    trace: Callable[[], Result], run: Callable[[], Result], *, only_if_asked: bool = False
) -> Result:
    """Returns `trace()`, or `run()` if `needs_values` or MLX itself says that it can't be traced."""
    try:
        with noting(can_abandon=True):
            return trace()
    except _Abandoned:
        pass
    except Exception as error:
        if only_if_asked or not any(text in str(error) for text in _OF_A_TRACE):
            raise
    return run()


def tracing(kind: Trace) -> contextlib.AbstractContextManager[None]:
    return noting(traces=(*open_traces(), kind))


def open_traces() -> tuple[Trace, ...]:
    """Returns the open traces, outermost first. A derivative counts only if it is the user's own."""
    if (noted := mode().notes.get("traces")) is not None:
        return noted
    if in_compiled_step():
        return ("compile",)
    is_open = _is_mlx_tracing() and not any(map(_is_trainer_s_derivative, call_stack()))
    return ("unknown",) if is_open else ()


def _is_trainer_s_derivative(frame: FrameType) -> bool:
    """Whether this is the frame of Keras's `train_step`, while it is computing its gradients."""
    is_step = frame.f_code.co_name == "train_step" and frame.f_globals is vars(trainer)
    return is_step and "grads" not in frame.f_locals


def in_transform() -> bool:
    """Whether any transform is running, derivatives included."""
    return "traces" in mode().notes or _is_mlx_tracing()


def in_compiled_step() -> bool:
    """Whether Keras's trainer is tracing its step, which only this private flag tells."""
    return bool(get_global_attribute(_TRACING_COMPILED_STEP))


def in_keras_map() -> bool:
    return any(frame.f_code is vectorized_map.__code__ for frame in call_stack())


def has_values(*arrays: mx.array) -> bool:
    """Computes the arrays and returns true, or returns false if they depend on a placeholder."""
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
