"""What a backend plugin imports."""

from multigrad.base.keras_internals import is_building
from multigrad.engine.plugin import Plugin
from multigrad.engine.replicas import Replicas
from multigrad.engine.rule import (
    HostFunction,
    Pullback,
    ResultSpec,
    Rule,
    Tensor,
    export_refusal,
    state_refusal,
)

__all__ = [
    "HostFunction",
    "Plugin",
    "Pullback",
    "Replicas",
    "ResultSpec",
    "Rule",
    "Tensor",
    "export_refusal",
    "is_building",
    "state_refusal",
]
