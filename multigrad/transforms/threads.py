"""Refuses a `wrt=` function that hands its forward pass to another thread, where no engine follows it."""

import threading
from collections.abc import Callable, Container, Sequence
from typing import Any

import keras
from multigrad.base.errors import RefusedValue
from multigrad.base.frames import running_module
from multigrad.base.hooks import READS
from multigrad.base.mode import changed, thread
from multigrad.engine.rule import Tensor

_WAITING = ("threading", "queue", "concurrent.futures.thread", "concurrent.futures._base")
# Global and not in the per-thread mode, since other threads add their reads to these.
_running: dict["OtherThreads", None] = {}


class OtherThreads:
    """Notes which variables other threads read while a function runs.

    Such a thread may have nothing to do with the function, as when it serves the model. Its read counts
    as the function's if the function is waiting at the time, or never reads that variable itself.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.reads: set[int] = set()
        self.awaited: set[int] = set()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        READS.always(_note_read)
        _running[self] = None
        try:
            with changed(is_in_wrt=True):
                return function(*args)
        finally:
            del _running[self]  # Ctrl-C could skip an `__exit__`, but not this.

    def refuse_reads(self, variables: Sequence[keras.Variable], own_reads: Container[int]) -> None:
        for variable in variables if self.reads else ():
            key = id(variable)
            if key in self.awaited or (key in self.reads and key not in own_reads):
                raise RefusedValue.of(
                    "closure",
                    f"The variable {variable.path!r} was read on another thread, where `wrt=` can't "
                    "follow it, so its gradient would be lost. Call the layers on the function's "
                    "own thread.",
                )


def _note_read(read: Callable[[keras.Variable], Tensor], variable: keras.Variable) -> Tensor:
    if _running and not thread.mode.is_in_wrt and not thread.mode.is_probing:
        for each in list(_running):
            each.reads.add(id(variable))
            if running_module(each.thread) in _WAITING:
                each.awaited.add(id(variable))
    return read(variable)
