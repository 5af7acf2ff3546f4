"""Flags that hold for the length of a block, in the thread that set them, and a way out of them all."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Value = TypeVar("Value")


@contextlib.contextmanager
def setting(flag: contextvars.ContextVar[Value], value: Value) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


def in_new_thread(function: Callable[..., Any], *args: Any) -> Any:
    """Engines and Keras keep their traces, tapes and scopes by thread, so a new one is outside them all."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()
