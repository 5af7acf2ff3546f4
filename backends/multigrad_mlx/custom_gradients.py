"""Holds MLX's own custom gradients, such as `keras.ops.custom_gradient`, to the rules of an op."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import mlx.core as mx
from keras_mlx.src.ops.core import _unstack_leading, custom_gradient
from multigrad.extend import Refusal, Tensor, call_stack, mode, noting, require_transpose

from multigrad_mlx.hooks import CUSTOM_GRADIENTS
from multigrad_mlx.programs import record
from multigrad_mlx.rules import custom, is_inexact
from multigrad_mlx.traces import in_transform, needs_values


def keeping_backwards() -> contextlib.AbstractContextManager[None]:
    """A block around `mx.vmap`. If a derivative from outside would miss a backward, it asks for a loop."""
    return CUSTOM_GRADIENTS.by(_ask_for_loop) if in_transform() else contextlib.nullcontext()


def checking_transposes() -> contextlib.AbstractContextManager[None]:
    """A block around a function. If forward mode goes through it, a custom gradient must be linear."""
    is_due = mode().forward_mode_errors
    return CUSTOM_GRADIENTS.by(_call_checked) if is_due else contextlib.nullcontext()


def _is_exempt(function: Any) -> bool:
    """Whether a custom function needs no check. The backward of Keras's `unstack` is its true one."""
    return function is _unstack_leading or "is_checking" in mode().notes


def _ask_for_loop(proceed: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_exempt(function):
        return proceed(function, *args, **kwargs)
    raise needs_values("A custom gradient must keep its backward")


def _call_checked(proceed: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """Checks that a custom gradient is linear, and then calls it. Keras keeps the last run's backward."""
    if _is_exempt(function):
        return proceed(function, *args, **kwargs)
    leaves = keras.tree.flatten(args)
    arrays = [x for x in leaves if isinstance(x, mx.array)]

    def flat(*values: Tensor) -> list[Tensor]:
        given = iter(values)
        filled = [next(given) if isinstance(x, mx.array) else x for x in leaves]
        return keras.tree.flatten(
            proceed(function, *keras.tree.pack_sequence_as(args, filled), **kwargs)
        )

    def pull(cotangents: Sequence[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
        return mx.vjp(flat, list(values), list(cotangents))[1]

    with noting(is_checking=True):
        try:
            require_transpose(_name(), lambda: record(pull, flat(*arrays), arrays))
            return proceed(function, *args, **kwargs)
        except Refusal as refusal:
            message = refusal
        outputs = proceed(function, *args, **kwargs)

    def backward(_: Tensor, cotangent: Tensor, __: Tensor) -> Tensor:
        if mode().pull.is_transposing:
            raise message
        return cotangent

    guard = custom(lambda y: y, backward)
    return keras.tree.map_structure(lambda y: guard(y) if is_inexact(y) else y, outputs)


def _name() -> str:
    """Returns the name of the function behind `custom_gradient`, or of the caller of `mx.custom_function`."""
    ours = ("multigrad.", "multigrad_mlx.")
    caller = next(x for x in call_stack() if not x.f_globals.get("__name__", "").startswith(ours))
    if caller.f_code is custom_gradient.__call__.__code__:
        return getattr(caller.f_locals["fun"], "__name__", "custom_gradient")
    return caller.f_code.co_name
