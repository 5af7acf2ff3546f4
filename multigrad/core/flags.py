"""Flags that hold for the length of a block, in the thread that set them."""

import contextlib
import contextvars
from collections.abc import Iterator


@contextlib.contextmanager
def setting(flag: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)
