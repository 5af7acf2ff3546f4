"""Flags that hold for the length of a block, in the thread that set them."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

Value = TypeVar("Value")


@contextlib.contextmanager
def setting(flag: contextvars.ContextVar[Value], value: Value) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)
