"""Workarounds that the three bundled plugins share. They follow Keras's internals, so they may change."""

from multigrad.base.interception import Interception
from multigrad.base.keras_internals import callers, in_rnn_cell, in_stateless_scope, running_loops
from multigrad.engine.rule import draw_refusal
from multigrad.variables.scope import VariableScope

__all__ = [
    "Interception",
    "VariableScope",
    "callers",
    "draw_refusal",
    "in_rnn_cell",
    "in_stateless_scope",
    "running_loops",
]
