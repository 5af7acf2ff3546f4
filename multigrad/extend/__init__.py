"""What a backend plugin imports."""

from multigrad.core.contract import Plugin, Pullback, Rule, Tensor
from multigrad.core.scopes import VariableLog

__all__ = ["Plugin", "Pullback", "Rule", "Tensor", "VariableLog"]
