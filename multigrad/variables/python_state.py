"""Makes a compiled function treat Python values as one that runs each time would.

A compiler runs the function's Python code once, and keeps what it saw. So if other code changes a
value that the function reads, it is compiled again. If the function itself changes one, keeps a
tensor or draws in Python, it is refused, on every backend alike.
"""

import itertools
import numbers
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.variables.reach import MISSING, Cell, Reach

_PLAIN = (numbers.Number, str, bytes, np.generic)
_OR_EAGERLY = "or compile with `run_eagerly=True`."


class _Values:
    """Some cells, with the value that each had when it was last looked at."""

    def __init__(self, cells: Iterable[Cell] = ()) -> None:
        self.cells: list[Cell] = []
        self._getters: list[Any] = []
        self._values: list[Any] = []
        for cell in cells:
            self.add(cell)

    def add(self, cell: Cell) -> None:
        self.cells.append(cell)
        self._getters.append(cell.get)
        self._values.append(cell.get())

    def changes(self) -> Iterator[tuple[Cell, Any, Any]]:
        """Each cell that has changed since, with its old value and its new one."""
        olds, news = self._values, list(map(operator.call, self._getters))
        self._values = news
        for index in itertools.compress(itertools.count(), map(operator.is_not, olds, news)):
            if not _are_equal(olds[index], news[index]):
                yield self.cells[index], olds[index], news[index]


class PythonState:
    """The Python values within reach of a function that is compiled.

    Args:
        label: Names the function in errors.
        roots: The function, and the objects that it is given, each with a name.

    Attributes:
        attributes_read: The names of the attributes that the user's code may read.
    """

    def __init__(self, label: str, roots: Iterable[tuple[str, Any]]) -> None:
        reach = Reach(roots)
        self.label, self.attributes_read, self._unseeded = label, reach.reads, reach.unseeded
        self._read = _Values(each for each in reach.cells if each.use.startswith("read"))
        self._others = _Values(each for each in reach.cells if not each.use.startswith("read"))
        self._unbuilt = {id(each.owner) for each in reach.cells if _is_unbuilt(each.owner)}
        self._changed: str | None = None

    def add(self, cell: Cell) -> None:
        """Adds a value that the compiled function holds as a constant."""
        self._read.add(cell)

    def changed_from_outside(self) -> str | None:
        """The path of a value that has changed since the function ran, which outdates it for good."""
        for cell, _, _ in self._read.changes():
            self._changed = cell.path
        return self._changed

    def before_run(self) -> None:
        if self._unseeded:
            self._refuse_draw(self._unseeded)
        for _ in self._others.changes():  # Other code is free to draw, and to empty a log.
            pass

    def after_run(self) -> None:
        """Refuses what the run has done to Python values, and undoes it."""
        changes = [*self._read.changes(), *self._others.changes()]
        faults = [change for change in changes if self._is_fault(*change)]
        self._unbuilt = set()
        if not faults:
            return
        for cell, old, _ in reversed(faults):
            if cell.put is not None:
                cell.put(old)
        self._changed = (cell := faults[0][0]).path
        if cell.use == "drawn from":
            self._refuse_draw(cell.path)
        if _holds_tensor(faults[0][2]):
            self._refuse(
                f"keeps a tensor in `{cell.path}`",
                f"Return it, assign it to a `keras.Variable`, {_OR_EAGERLY}",
            )
        self._refuse(
            f"changes `{cell.path}`, which it also reads",
            f"Keep that value in a `keras.Variable` and branch on it with `keras.ops.cond`, fill a cache "
            f"before `fit`, {_OR_EAGERLY}",
        )

    def _is_fault(self, cell: Cell, old: Any, new: Any) -> bool:
        if cell.use in ("drawn from", "read by Keras"):
            return cell.use == "drawn from"
        if _holds_tensor(new):
            return True
        if cell.use == "written" or id(cell.owner) in self._unbuilt:
            return False
        # A metric or an optimizer may set itself up at its first use, and any code may fill a cache.
        if isinstance(cell.owner, (keras.Metric, keras.Optimizer)) and (old is MISSING or not old):
            return isinstance(old, numbers.Number) and not isinstance(old, bool)
        return not (old is None or old is MISSING) or isinstance(new, numbers.Number)

    def _refuse_draw(self, path: str) -> NoReturn:
        self._refuse(
            f"draws random numbers from `{path}`",
            f"Draw with `multigrad.random` and a `keras.random.SeedGenerator`, {_OR_EAGERLY}",
        )

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        raise RefusedValue.of(
            "impure",
            f"{self.label} {what}, but on JAX and TensorFlow its Python code runs only while it is "
            f"compiled, and not for each batch. {remedy}",
        )


def _are_equal(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_are_equal, old, new))
    return old is new or (isinstance(old, _PLAIN) and bool(old == new))


def _is_unbuilt(owner: Any) -> bool:
    return isinstance(owner, keras.Layer) and not isinstance(owner, keras.Model) and not owner.built


def _holds_tensor(value: Any) -> bool:
    leaves = nests.flatten(value)[0]
    return any(ops.is_tensor(x) and not isinstance(x, keras.Variable) for x in leaves)
