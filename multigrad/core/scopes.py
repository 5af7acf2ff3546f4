"""Observes what code does to Keras variables, and whether Keras is only inferring shapes."""

import inspect
from typing import Any

import keras

# Keras has no public way to ask whether it is building a model, or holding back assignments.
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope as is_building
from multigrad.core.contract import Tensor

__all__ = ["VariableLog", "in_rnn_cell", "in_stateless_scope", "is_building"]


class VariableLog(keras.StatelessScope):
    """A scope that notes each variable read, and holds back each write and added loss."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True)
        self.reads: dict[int, keras.Variable] = {}
        self.writes: dict[int, tuple[keras.Variable, Tensor]] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        if id(variable) in self.writes:
            return self.writes[id(variable)][1]
        self.reads[id(variable)] = variable
        outer = self.original_scope
        return None if outer is None else outer.get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        self.writes[id(update[0])] = update


_RNN_CALL = inspect.unwrap(keras.layers.RNN.call).__code__


def in_rnn_cell() -> bool:
    """Keras runs a cell one extra time, to learn its output's shape."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _RNN_CALL:
        frame = frame.f_back
    return frame is not None
