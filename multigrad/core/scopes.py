"""Observes what code does to Keras variables, and whether Keras is only inferring shapes."""

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import keras

# Keras has no public way to ask whether it is building a model, or holding back assignments.
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope as is_building
from multigrad.core.contract import Tensor

__all__ = ["VariableLog", "callers", "in_rnn_cell", "in_stateless_scope", "is_building"]
_RNN_FILE = inspect.getfile(keras.layers.RNN)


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


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The call stack from `frame`, or from here, outwards."""
    frame = frame or inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_rnn_cell(running: Iterable[CodeType] | None = None) -> bool:
    """Keras runs a cell one extra time, to learn its output's shape.

    A compiler that interprets the callers passes their code as `running`.
    """
    codes = (frame.f_code for frame in callers()) if running is None else running
    return any(code.co_filename == _RNN_FILE and "call" in code.co_name for code in codes)
