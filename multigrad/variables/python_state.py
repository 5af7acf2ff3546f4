"""Makes a compiled function treat Python values as one that runs each time would.

A compiler runs the function's Python code once, and keeps what it saw. So if other code changes a
value that the function reads, it is compiled again. If the function itself changes one, keeps a
tensor or draws in Python, it is refused, on every backend alike.
"""

import itertools
import numbers
import operator
import random
from collections.abc import Callable, Container, Iterable
from types import CodeType
from typing import Any, NoReturn, TypeVar

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import noting_code
from multigrad.variables.reach import MISSING, Cell, Reach

Result = TypeVar("Result")
Change = tuple[Cell, Any, Any]  # With its old value and its new one.
_ENTROPY = random.SystemRandom.getrandbits.__code__  # Where NumPy gets a seed if it is given none.
_PLAIN = (numbers.Number, str, bytes, np.generic)
_OR_EAGERLY = "or compile with `run_eagerly=True`."


class _Values:
    """Some cells, with the value that each had when it was last looked at.

    That is done for each step, when they have left the processor's cache, so it touches few objects.
    """

    def __init__(self, cells: Iterable[Cell] = ()) -> None:
        self._cells: list[Cell] = []  # Those with an entry come first.
        self._values: list[Any] = []
        self._dicts: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._getters: list[Callable[[], Any]] = []
        for cell in cells:
            self.add(cell)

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
        """Those since the last look."""
        entries = map(dict.get, self._dicts, self._keys, itertools.repeat(MISSING))
        olds, news = self._values, [*entries, *map(operator.call, self._getters)]
        if all(map(operator.is_, olds, news)):
            return []
        self._values = news
        changes = zip(self._cells, olds, news, strict=True)
        others = itertools.compress(changes, map(operator.is_not, olds, news))
        return [(cell, old, new) for cell, old, new in others if not _are_equal(old, new)]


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
        self.label, self.attributes_read = label, reach.reads
        self._generator_makers, self._advancers = reach.generator_makers, reach.advancers
        self._attributes_written = reach.writes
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

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls the function. Refuses what that does to Python values, and undoes it."""
        self._others.changes()  # Other code is free to draw, and to empty a log.
        if self._generator_makers or self._advancers:
            result, ran = noting_code(function, *args)
            self._refuse_unseen_changes(ran)
        else:
            result = function(*args)
        changes = self._read.changes() + self._others.changes()
        faults = [change for change in changes if self._is_fault(*change)]
        self._unbuilt = set()
        if faults:
            self._refuse_changes(faults)
        return result

    def undo(self) -> None:
        """Puts back each value that has changed since it was last looked at."""
        _put_back(self._read.changes() + self._others.changes())

    def _refuse_unseen_changes(self, ran: Container[CodeType]) -> None:
        """No cell shows a new generator, or an iterator's place. The first run tells if their code runs."""
        for code, (name, is_unseeded) in self._generator_makers.items():
            if code in ran and (is_unseeded or _ENTROPY in ran):
                self._refuse_draw(f"{name}()")
        for code, path in self._advancers.items():
            if code in ran:
                self._refuse(
                    f"takes the next item of `{path}`",
                    f"Make that part of the data, or count in a `keras.Variable`, {_OR_EAGERLY}",
                )
        self._generator_makers, self._advancers = {}, {}

    def _refuse_changes(self, faults: list[Change]) -> NoReturn:
        _put_back(faults)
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
        if cell.use == "drawn from":
            return True
        # Keras changes some of its own. A step may freeze a layer, which is then compiled again.
        if cell.use == "read by Keras":
            return cell.path.rpartition(".")[2] in self._attributes_written - {"trainable"}
        if _holds_tensor(new):
            return True
        if cell.use == "written" or id(cell.owner) in self._unbuilt:
            return False
        # A metric or an optimizer may set itself up at its first use, and any code may fill a cache.
        if isinstance(cell.owner, (keras.Metric, keras.Optimizer)) and (old is MISSING or not old):
            return isinstance(old, numbers.Number) and not isinstance(old, bool)
        return not (old is None or old is MISSING) or isinstance(new, _PLAIN)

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


def _put_back(changes: list[Change]) -> None:
    for cell, old, _ in reversed(changes):
        if cell.put is not None:
            cell.put(old)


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
