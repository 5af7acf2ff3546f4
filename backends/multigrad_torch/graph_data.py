"""Python objects that a compiled graph refers to by number, since a node holds only plain values."""

import contextlib
import itertools
import weakref
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator

_entries: weakref.WeakValueDictionary[int, "Entry"] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_kept_for_good: list["Entry"] = []


class Entry:
    """`look_up(entry.number)` gives the value, for as long as the entry lives."""

    def __init__(self, value: Any) -> None:
        self.value, self.number = value, next(_numbers)
        _entries[self.number] = self

    def keep_with_graph(self) -> int:
        """Ties the entry's life to the code that is being compiled."""
        with contextlib.suppress(AttributeError):
            # Dynamo holds these functions until it drops the compiled code, and then calls them.
            InstructionTranslator.current_tx().output.cleanups.append(lambda: self)
            return self.number
        _kept_for_good.append(self)  # Another tracer is at work, which tells nothing of the kind.
        return self.number


def look_up(number: int) -> Any:
    return _entries[number].value
