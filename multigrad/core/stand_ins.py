"""Differentiates a model at other values than its variables hold.

Code that reads a weight again on the way back would get the variable, and so a wrong gradient.
"""

from collections.abc import Iterable, Sequence

import keras
from multigrad.core.contract import Pullback, Tensor
from multigrad.core.discovery import plugin
from multigrad.core.scopes import VariableLog


class StandIns(keras.StatelessScope):
    """A scope for the forward pass. `user` names it in errors."""

    def __init__(self, user: str, values: Iterable[tuple[keras.Variable, Tensor]]) -> None:
        super().__init__(list(values), collect_losses=True)
        self.user = user

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        if plugin().in_remat():
            raise NotImplementedError(
                f"On this backend, {self.user} can't differentiate a model that reads "
                f"{variable.path!r} inside `keras.remat` or a `RematScope`. Use the layer without it."
            )
        return super().get_current_value(variable)


def pull_without_weights(pull: Pullback, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
    with VariableLog() as log:
        gradients = pull(cotangents)
    for variable in log.reads.values():
        if variable.trainable:
            raise ValueError(
                f"A custom gradient reads the weight {variable.path!r}, which does not hold the "
                "point being tried. Pass the weight to that function as an argument."
            )
    return gradients
