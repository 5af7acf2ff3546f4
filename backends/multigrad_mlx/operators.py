"""Gives MLX's operators the meaning that they have on the other engines."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from multigrad.extend import Tensor, mode

from multigrad_mlx.hooks import AUGMENTED_ASSIGNMENTS, NUMPY_OPERANDS


def as_on_other_engines() -> contextlib.ExitStack:
    """A block in which `x += y` rebinds `x`, and a NumPy array times `x` is an array of MLX's."""
    blocks = contextlib.ExitStack()
    if NUMPY_OPERANDS.name not in mode().handlers:
        blocks.enter_context(AUGMENTED_ASSIGNMENTS.by(_rebind))
        blocks.enter_context(
            NUMPY_OPERANDS.by(lambda proceed, *args, **kwargs: proceed(*args, **kwargs))
        )
    return blocks


def _rebind(in_place: Callable[..., Tensor], x: Tensor, y: Any) -> Tensor:
    return in_place(copy.copy(x), y)
