"""Observes what code does to Keras variables, and whether Keras is only inferring shapes."""

from typing import Any

import keras

# Keras has no public way to ask whether it is building a model, or holding back assignments.
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from multigrad.core.contract import Tensor

__all__ = ["VariableLog", "in_stateless_scope", "is_building"]


def is_building() -> bool:
    """Whether Keras is only inferring shapes, from placeholders or made-up values."""
    return in_symbolic_scope()


class VariableLog(keras.StatelessScope):
    """A scope that notes each variable read, and holds back each write and added loss."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True)
        self.reads: dict[int, keras.Variable] = {}
        self.writes: dict[int, tuple[keras.Variable, Tensor]] = {}

    def would_lose_losses(self) -> bool:
        """Whether losses were added, and an enclosing scope was collecting them."""
        return bool(self.losses) and getattr(self.original_scope, "collect_losses", False)

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        if id(variable) in self.writes:
            return self.writes[id(variable)][1]
        self.reads[id(variable)] = variable
        outer = self.original_scope
        return None if outer is None else outer.get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        self.writes[id(update[0])] = update
