"""Helpers for the arguments of constructors."""

import numbers
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


def is_count(value: Any, least: int = 1) -> bool:
    """Whether it is a Python or NumPy integer, and at least `least`."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and value >= least


class Untracked(Generic[Value]):
    """Holds a value where Keras neither rewrites its containers nor saves what is in them."""

    def __init__(self, value: Value) -> None:
        self.value = value
