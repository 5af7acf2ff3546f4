"""Holds TensorFlow's own custom gradients, such as `keras.ops.custom_gradient`, to the rules of an op."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Tensor, Unsupported, mode, require_transpose

from multigrad_tensorflow.hooks import CUSTOM_GRADIENTS
from multigrad_tensorflow.programs import record


def is_custom_rule(function: Any) -> bool:
    """Whether its gradient may differ from its slope. TensorFlow's own, as in `silu`, are true ones."""
    return not str(getattr(function, "__module__", "")).startswith(
        ("tensorflow.", "multigrad_tensorflow.")
    )


def checking_transposes() -> contextlib.AbstractContextManager[None]:
    """A block around a function. If forward mode goes through it, a custom gradient must be linear."""
    is_due = mode().forward_mode_errors
    return CUSTOM_GRADIENTS.by(_call_checked) if is_due else contextlib.nullcontext()


def _call_checked(proceed: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    if not is_custom_rule(function) or hasattr(function, "multigrad_is_checked"):
        return proceed(function, args, kwargs)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
        result, backward = function(*args, **kwargs)

        def checked_backward(backward: Callable[..., Any], *cotangents: Any, **others: Any) -> Any:
            gradients = backward(*cotangents, **others)
            _check(function, functools.partial(backward, **others), cotangents)
            return gradients

        # TensorFlow reads the signature, to see whether the backward takes variables.
        wrapper = functools.partial(checked_backward, backward)
        return result, tf.__internal__.decorator.make_decorator(backward, wrapper)

    checked.multigrad_is_checked = True  # type: ignore[attr-defined]
    return proceed(checked, args, kwargs)


def _check(function: Any, backward: Callable[..., Any], cotangents: Sequence[Any]) -> None:
    # Under a tape, a graph's loops and branches get their gradients ahead, for any pull that may come.
    in_body = getattr(tf.compat.v1.get_default_graph(), "_forward_graph", None) is not None
    is_early = in_body and mode().pull.name == "UNKNOWN" and mode().forward_mode_errors
    if not (mode().pull.is_transposing or is_early):
        return

    def pull(inputs: Sequence[Tensor], _: Sequence[Tensor]) -> list[Tensor]:
        given = iter(inputs)
        gradients = backward(*[None if dy is None else next(given) for dy in cotangents])
        return [dx for dx in tf.nest.flatten(gradients) if dx is not None]

    inputs = [tf.convert_to_tensor(dy) for dy in cotangents if dy is not None]
    try:
        require_transpose(getattr(function, "__name__", function), lambda: record(pull, inputs, []))
    except Unsupported as error:
        if not is_early:
            raise
        for found in mode().forward_mode_errors:
            found.append(error)
