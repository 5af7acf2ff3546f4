"""Holds torch's own custom gradients, such as `keras.ops.custom_gradient`, to the rules of an op."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from multigrad.extend import Tensor, mode, require_transpose

from multigrad_torch.hooks import CUSTOM_BACKWARDS, CUSTOM_FUNCTIONS, KERAS_CUSTOM_GRADIENTS
from multigrad_torch.programs import is_inexact, record


def checking_transposes() -> contextlib.AbstractContextManager[None]:
    """A block around a pull. If that is for forward mode, a custom gradient must be linear."""
    if not mode().pull.is_transposing:
        return contextlib.nullcontext()
    return CUSTOM_BACKWARDS.by(_pull_checked)


def recording_closures() -> contextlib.AbstractContextManager[None]:
    """A block in which the values that the backward of a `keras.ops.custom_gradient` closes over have slopes.

    They are computed in a `Function`'s forward, so a second derivative would take them for constants.
    """
    return KERAS_CUSTOM_GRADIENTS.by(_forward_recorded)


def keeping_rows_apart() -> contextlib.AbstractContextManager[None]:
    """A block around `torch.vmap`, which would run a custom gradient of shared values once.

    That would be on the sum of the rows' cotangents. So its arguments are made to depend on the row.
    """
    return CUSTOM_FUNCTIONS.by(_call_for_each_row)


def _call_for_each_row(
    proceed: Callable[..., Any], function: type, *args: Any, **kwargs: Any
) -> Any:
    marker = mode().row_marker
    if marker is not None and not function.__module__.startswith("multigrad_torch."):
        args = tuple(torch.where(marker, x, x) if is_inexact(x) else x for x in args)
    return proceed(function, *args, **kwargs)


def _forward_recorded(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.enable_grad():
        output = proceed(*args, **kwargs)
    return output.detach() if isinstance(output, torch.Tensor) else output


def _pull_checked(proceed: Callable[..., Any], node: Any, *cotangents: Any) -> Any:
    if hasattr(node, "rule") or not mode().pull.is_transposing:  # An op has its own check.
        return proceed(node, *cotangents)
    returned = []

    def pull(inputs: Sequence[Tensor], _: Sequence[Tensor]) -> list[Tensor]:
        given = iter(inputs)
        returned.append(proceed(node, *[next(given) if is_inexact(x) else x for x in cotangents]))
        return list(filter(is_inexact, returned[0] if isinstance(returned[0], tuple) else returned))

    name = getattr(getattr(node, "forward_fn", None), "__name__", None)
    program = record(pull, list(filter(is_inexact, cotangents)), [])
    require_transpose(name or node.name().removesuffix("Backward"), lambda: program)
    return returned[0]
