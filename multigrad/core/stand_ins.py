"""Differentiates a model at other values than its variables hold.

Code that reads a weight again on the way back would get the variable, and so a wrong gradient.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
from multigrad.core.contract import Pullback, Tensor
from multigrad.core.discovery import plugin
from multigrad.core.models import all_layers
from multigrad.core.scopes import VariableLog


class StandIns(keras.StatelessScope):
    """A scope for the forward pass, which notes the variables used. `user` names it in errors."""

    def __init__(self, user: str, values: Iterable[tuple[keras.Variable, Tensor]]) -> None:
        super().__init__(list(values), collect_losses=True)
        self.user = user
        self.reads: dict[int, keras.Variable] = {}
        self.writes: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        if variable.trainable or id(variable) in self.writes:
            self._refuse_remat(variable)
        self.reads[id(variable)] = variable
        return super().get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        self._refuse_remat(variable := update[0])
        self.writes[id(variable)] = variable
        super().add_update(update)

    def _refuse_remat(self, variable: keras.Variable) -> None:
        if plugin().in_remat():
            raise NotImplementedError(
                f"On this backend, {self.user} can't differentiate a model that uses "
                f"{variable.path!r} inside `keras.remat` or a `RematScope`. Do without it, or pass "
                "`weight.value` to the function as a positional argument."
            )


def refuse_torch_modules(user: str, model: keras.Model) -> None:
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.TorchModuleWrapper) and layer.trainable_weights:
            raise NotImplementedError(
                f"{user} can't differentiate by the weights of {layer.name!r}, a torch module, which "
                "reads them behind Keras's back. Freeze it, or write it with Keras layers."
            )


def pull_without_weights(pull: Pullback, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
    with VariableLog() as log:
        gradients = pull(cotangents)
    for variable in log.reads.values():
        if variable.trainable:
            raise ValueError(
                f"A custom gradient reads the weight {variable.path!r}, which does not hold the "
                "point being tried. Pass `weight.value` to that function as an "
                "argument."
            )
    return gradients
