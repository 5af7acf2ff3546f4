"""Cells: places that hold Python values, and how to tell and undo what has changed in them."""

import contextlib
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

MISSING: Any = object()
PLAIN = (numbers.Number, str, bytes, np.generic)
Use = Literal["read", "read by a library", "written", "drawn from"]


class Cell(NamedTuple):
    """One place that holds a value, such as an attribute, a global or an entry of a dict.

    Attributes:
        owner: The object whose attribute it is, or lies in.
        put: Gives the place an earlier value back.
        entry: The dict and the key that hold the value, if any do. Those are the quickest to read in bulk.
        container: The list, dict or the like that it is a part of.
    """

    path: str
    use: Use
    get: Callable[[], Any]
    put: Callable[[Any], None] | None = None
    owner: Any = None
    entry: tuple[dict[str, Any], str] | None = None
    container: Any = None

    @property
    def can_swap(self) -> bool:
        """Whether `put` works both ways. A container's length can only be cut."""
        return self.put is not None and getattr(self.get, "__name__", None) != "__len__"


Change = tuple[Cell, Any, Any]  # With its old value and its new one.


class Values:
    """Detects changes in some cells, by keeping the value that each had at the last check.

    The check runs at every step, on a cold processor cache, so it touches as few objects as it can.
    """

    def __init__(self, cells: Iterable[Cell] = ()) -> None:
        self._cells: list[Cell] = []  # Those with an entry come first.
        self._values: list[Any] = []
        self._dicts: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._getters: list[Callable[[], Any]] = []
        for cell in cells:
            self.add(cell)

    @classmethod
    def joined(cls, parts: Iterable["Values"]) -> "Values":
        """The cells of all the parts, with the values that they have now."""
        whole, rest = cls(), list[Cell]()
        for part in parts:
            whole._cells += part._cells[: len(part._keys)]
            rest += part._cells[len(part._keys) :]
            whole._dicts += part._dicts
            whole._keys += part._keys
            whole._getters += part._getters
        whole._cells += rest
        whole._values = list(whole._present())
        return whole

    def add(self, cell: Cell) -> None:
        if cell.entry is None:
            index, value = len(self._cells), cell.get()
            self._getters.append(cell.get)
        else:
            (holder, key), index = cell.entry, len(self._keys)
            value = holder[key]
            self._dicts.append(holder)
            self._keys.append(key)
        self._cells.insert(index, cell)
        self._values.insert(index, value)

    def changes(self) -> list[Change]:
        """Returns the changes since the last check."""
        if all(map(operator.is_, self._values, self._present())):
            return []
        olds, self._values = self._values, list(self._present())
        return self._between(olds, self._values)

    def differences(self) -> list[Change]:
        """The same, but it does not count as a look."""
        return self._between(self._values, list(self._present()))

    def _between(self, olds: list[Any], news: list[Any]) -> list[Change]:
        others = itertools.compress(itertools.count(), map(operator.is_not, olds, news))
        return [
            (self._cells[i], olds[i], news[i]) for i in others if not are_equal(olds[i], news[i])
        ]

    def _present(self) -> Iterator[Any]:
        entries = map(dict.get, self._dicts, self._keys, itertools.repeat(MISSING))
        return itertools.chain(entries, map(operator.call, self._getters))


def put_back(changes: list[Change]) -> None:
    for cell, old, _ in reversed(changes):
        if cell.put is not None:
            cell.put(old)


def are_equal(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(are_equal, old, new))
    if isinstance(old, frozenset):
        return old == new
    return old is new or (isinstance(old, PLAIN) and bool(old == new))


@contextlib.contextmanager
def holding(values: Iterable[tuple[Cell, Any]]) -> Iterator[None]:
    """A block in which these cells have these values."""
    with contextlib.ExitStack() as stack:
        for cell, value in values:
            assert cell.put is not None
            stack.callback(cell.put, cell.get())
            cell.put(value)
        yield
