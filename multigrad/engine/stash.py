"""Keeps Python objects from a forward to its backward, in bounded memory.

No engine says when a backward will never come, so old entries are pushed out. The backward must then
run the forward again, or refuse.
"""

import contextlib
import threading
import weakref
from typing import Any

from multigrad.engine.rule import Caller

NOTHING = 0
_FIRST_CAPACITY, _LARGEST_CAPACITY = 16, 1024  # In entries.


class Stash:
    """Holds objects under integer tickets, which can pass through an engine's graph."""

    def __init__(self) -> None:
        self._entries: dict[int, Any] = {}
        self._used: set[int] = set()
        self._ticket = NOTHING
        self._capacity = _FIRST_CAPACITY
        self._lock = threading.Lock()

    def put(self, value: Any, is_bounded: bool = True) -> int:
        """Returns a ticket that fits in an int32. Without a bound, someone must call `clear`."""
        self.drop_used()
        with self._lock:
            if is_bounded and len(self._entries) >= self._capacity:
                del self._entries[next(iter(self._entries))]
            self._ticket = self._ticket % (2**31 - 1) + 1
            self._entries[self._ticket] = value
            return self._ticket

    def drop_used(self) -> None:
        """Frees the entries that were read. This waits for a forward, as a Jacobian reads many times."""
        with self._lock:
            while self._used:
                self._entries.pop(self._used.pop(), None)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._used.clear()

    def get(self, ticket: int) -> Any | None:
        with self._lock:
            if ticket in self._entries:
                self._used.add(ticket)
                return self._entries[ticket]
            if len(self._entries) >= self._capacity:  # A step makes more calls than fit: an RNN.
                self._capacity = min(2 * self._capacity, _LARGEST_CAPACITY)
            return None


class StashOwner(Caller):
    """A step or a compiled function, at whose end no backward is still to come.

    Attributes:
        stashes: Those that the running call has put a pullback in.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stashes: list[weakref.ref[Stash]] = []

    def empty_stashes(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while self.stashes:
                if (stash := self.stashes.pop()()) is not None:
                    stash.clear()
