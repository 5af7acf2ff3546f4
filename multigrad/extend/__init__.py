"""What a backend plugin imports."""

from multigrad.core.contract import (
    HostFunction,
    Plugin,
    Pullback,
    ResultSpec,
    Rule,
    Tensor,
    export_refusal,
    state_refusal,
)
from multigrad.core.replicas import Replicas
from multigrad.core.scopes import is_building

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
