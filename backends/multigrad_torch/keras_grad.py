"""`keras.ops.grad` inside a transform. On torch it detaches what it takes and gives, unlike elsewhere."""

import contextlib
from collections.abc import Callable
from typing import Any

from multigrad.extend import Unsupported, grad

from multigrad_torch.hooks import KERAS_GRADS


def differentiable_keras_grad() -> contextlib.AbstractContextManager[None]:
    """A block in which `keras.ops.grad` is `multigrad.grad`."""
    return KERAS_GRADS.by(_replace)


def _replace(_: object, f: Any, argnums: Any = 0) -> Callable[..., Any]:
    if not callable(f):  # The hook's other place: a function that Keras made earlier is running.
        raise Unsupported.of(
            "derivative",
            "On torch, a function that `keras.ops.grad` made outside a multigrad transform has no "
            "derivative. Make it with `multigrad.grad`.",
        )
    return grad(f, argnums)
