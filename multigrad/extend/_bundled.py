"""Workarounds that the three bundled plugins share. They follow Keras's internals, so they may change."""

from multigrad.base.flags import setting
from multigrad.base.interception import Interception
from multigrad.base.keras_internals import (
    BACKEND_OPS,
    callers,
    calling_modules,
    in_rnn_cell,
    in_stateless_scope,
    own_value,
    running_loops,
)
from multigrad.base.nests import map_leaves
from multigrad.base.x64 import HAS_X64_MODE, X64_REMEDY, keeping_64_bits, keeps_64_bits
from multigrad.engine.frozen_files import ONNX, FrozenFiles, file_being_written
from multigrad.engine.guests import (
    SIZE_FROM_DATA,
    Flat,
    ForeignFunction,
    Guest,
    Traits,
    Unfit,
    closure_refusal,
)
from multigrad.engine.host_calls import note_activity
from multigrad.engine.mapped_rule import MappedRule
from multigrad.engine.rule import (
    OwnStep,
    draw_refusal,
    gap_refusal,
    map_refusal,
)
from multigrad.variables.scope import VariableScope, current_value, is_carried, writes_are_held

__all__ = [
    "BACKEND_OPS",
    "HAS_X64_MODE",
    "ONNX",
    "SIZE_FROM_DATA",
    "X64_REMEDY",
    "Flat",
    "ForeignFunction",
    "FrozenFiles",
    "Guest",
    "Interception",
    "MappedRule",
    "OwnStep",
    "Traits",
    "Unfit",
    "VariableScope",
    "callers",
    "calling_modules",
    "closure_refusal",
    "current_value",
    "draw_refusal",
    "file_being_written",
    "gap_refusal",
    "in_rnn_cell",
    "in_stateless_scope",
    "is_carried",
    "keeping_64_bits",
    "keeps_64_bits",
    "map_leaves",
    "map_refusal",
    "note_activity",
    "own_value",
    "running_loops",
    "setting",
    "writes_are_held",
]
