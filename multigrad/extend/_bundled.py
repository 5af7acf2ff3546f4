"""Workarounds that the three bundled plugins share. They follow Keras's internals, so they may change."""

from multigrad.core.scopes import VariableLog, in_stateless_scope
from multigrad.core.stack import callers, in_rnn_cell

__all__ = ["VariableLog", "callers", "in_rnn_cell", "in_stateless_scope"]
