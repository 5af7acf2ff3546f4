"""What a backend plugin imports."""

from multigrad.core.contract import (
    HostFunction,
    Plugin,
    Pullback,
    ResultSpec,
    Rule,
    Tensor,
    export_refusal,
)
from multigrad.core.scopes import VariableLog, is_building

__all__ = [
    "HostFunction",
    "Plugin",
    "Pullback",
    "ResultSpec",
    "Rule",
    "Tensor",
    "VariableLog",
    "export_refusal",
    "is_building",
]
