"""Looks: further evaluations of the loss whose gradient an optimizer is applying.

Keras's `apply` takes only gradients, and wrappers such as `LossScaleOptimizer` pass nothing else on. So
the caller, which is `minimize` or a driver, offers the looks in the mode for the length of `apply`.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import keras
from multigrad.base.errors import Unsupported
from multigrad.base.mode import Block, changed, mode
from multigrad.engine.rule import Tensor, Tensors
from multigrad.variables.models import unwrapped


class Looks(Protocol):
    """One batch's loss as a pure function of the weights, with one tensor for each. Nothing is scaled."""

    @property
    def weights(self) -> Sequence[keras.Variable]: ...

    def value_and_grad(self, values: Tensors) -> tuple[Tensor, list[Tensor]]:
        """The loss and its gradient, with these values in the weights."""

    def hvp(self, tangents: Tensors) -> list[Tensor]:
        """The product with the Hessian at the weights' present values."""


def looks_again(optimizer: Any) -> bool:
    """Whether the optimizer needs looks."""
    return getattr(unwrapped(optimizer), "_looks_again", False)


def offering(looks: Looks) -> Block:
    """A block in which an optimizer of these weights may take looks."""
    return changed(looks=looks)


def offered_looks(label: str, weights: Sequence[keras.Variable]) -> Looks:
    """The looks for the optimizer that `label` names, or else a refusal."""
    looks = mode().looks
    if looks is None or list(map(id, looks.weights)) != list(map(id, weights)):
        mode().run(_refuse, label)  # That gives a stateless trainer's variables their values back.
    return looks


def _refuse(label: str) -> NoReturn:
    raise Unsupported.of(
        "step",
        f"{label} evaluates the loss again, but `apply` gives it only gradients. Keep Keras's own "
        "`train_step`, or call `optimizer.minimize(loss_function, weights)` in a step of a "
        "`multigrad.Model`, in `multigrad.jit` or in eager code. It can't be part of a `MultiOptimizer`.",
    )
