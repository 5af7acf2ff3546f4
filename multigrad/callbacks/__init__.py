"""Callbacks for `fit`, `evaluate` and `predict`."""

from multigrad.callbacks.resets import ResetStates
from multigrad.callbacks.roll_back import RollBackOnError

__all__ = ["ResetStates", "RollBackOnError"]
