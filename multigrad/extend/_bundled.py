"""Workarounds that the three bundled plugins share. They follow Keras's internals, so they may change."""

from multigrad.base.flags import setting
from multigrad.base.interception import Interception
from multigrad.base.keras_internals import (
    callers,
    in_rnn_cell,
    in_stateless_scope,
    own_value,
    running_loops,
)
from multigrad.engine.mapped_rule import MappedRule
from multigrad.engine.rule import OwnStep, draw_refusal, gap_refusal, map_refusal
from multigrad.variables.scope import VariableScope, current_value, writes_are_held

__all__ = [
    "Interception",
    "MappedRule",
    "OwnStep",
    "VariableScope",
    "callers",
    "current_value",
    "draw_refusal",
    "gap_refusal",
    "in_rnn_cell",
    "in_stateless_scope",
    "map_refusal",
    "own_value",
    "running_loops",
    "setting",
    "writes_are_held",
]
