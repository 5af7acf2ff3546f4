"""Finds the Python values that a function can reach, without running it.

The search goes by the names in the user's code. It follows globals, closures, containers, and each
attribute or method that some code it has found names. Each place that holds a value becomes a `Cell`,
which costs one call to read again.
"""

import argparse
import dataclasses
import functools
import inspect
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from multigrad.base.bytecode import CALLED, is_installed, names_in
from multigrad.startup import ENGINES

MISSING: Any = object()
MOST_ITEMS, MOST_BYTES = 256, 4096  # Of a larger container or array, the contents are not watched.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MAKES_GENERATOR = (np.random.default_rng, np.random.RandomState, random.Random)
_FRAMEWORKS = ("builtins", "abc", "typing", "keras", "multigrad", "flax", *ENGINES)
_KERAS_OBJECTS = (
    keras.Layer,
    keras.Loss,
    keras.Metric,
    keras.Optimizer,
    keras.Regularizer,
    keras.constraints.Constraint,
    keras.optimizers.schedules.LearningRateSchedule,
)
# Which of the methods that a subclass overrides Keras calls in a step.
_OF_A_MODEL = {"call", "__call__", "compute_loss", "compute_mask", "compute_metrics"}
_NEVER = {"__init__", "build", "get_config", "from_config"}

Use = Literal["read", "read by Keras", "written", "drawn from"]


class Cell(NamedTuple):
    """One place that holds a value, such as an attribute, a global or an entry of a dict.

    Attributes:
        owner: The object whose attribute it is, or lies in.
        put: Gives the place an earlier value back.
    """

    path: str
    use: Use
    get: Callable[[], Any]
    put: Callable[[Any], None] | None = None
    owner: Any = None


@functools.singledispatch
def run_by(value: Any) -> Iterable[Any]:
    """The user's functions and values that a library's callable runs as part of its caller."""
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    return () if wrapped is None else (wrapped,)


run_by.register(
    functools.partial, lambda value: (value.func, *value.args, *value.keywords.values())
)
run_by.register(types.MethodType, lambda value: (value.__func__, value.__self__))


class Reach:
    """The cells within reach of some named values.

    Attributes:
        reads: The names of the attributes that the user's code reads.
        unseeded: The path of a call that makes a generator with no seed, if there is one.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.cells: list[Cell] = []
        self.reads: set[str] = set()
        self.unseeded: str | None = None
        self._writes: set[str] = set()
        self._seen: dict[Any, Any] = {}  # It keeps each value alive, and so its `id` taken.
        self._objects: list[tuple[str, Any]] = []
        for path, value in roots:
            self._visit(path, value)
        searched = None
        while searched != (size := (len(self._objects), len(self.reads), len(self._writes))):
            searched = size  # Each method may name more attributes, of any object.
            for path, value in list(self._objects):
                self._search_attributes(path, value)
        if "rvs" in self.reads:  # How SciPy draws from NumPy's generator.
            self._visit("scipy.stats", np.random.random)

    def _is_new(self, value: Any, *key: Any) -> bool:
        is_new = (id(value), *key) not in self._seen
        self._seen[id(value), *key] = value
        return is_new

    def _add(self, cell: Cell) -> None:
        self.cells.append(cell)
        if cell.use != "written":
            self._visit(cell.path, cell.get(), cell)
        elif isinstance(log := cell.get(), list):
            last = Cell(cell.path, "written", functools.partial(_item, log, -1))
            self.cells.append(last._replace(put=functools.partial(_truncate_after, log)))

    def _visit(self, path: str, value: Any, within: Cell | None = None) -> None:
        use: Use = within.use if within else "read"
        owner = within.owner if within else None
        is_container = isinstance(value, (dict, list, tuple, set, np.ndarray))
        if not self._is_new(value, use if is_container else None):
            return
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self.cells.append(Cell(path, "drawn from", functools.partial(pickle.dumps, value)))
        elif isinstance(source := _bound_to(value), _GENERATORS):
            self._visit(path, source)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= MOST_BYTES:
                self.cells.append(Cell(path, use, value.tobytes, None, owner))
        elif is_container:
            self._search_items(Cell(path, use, value.__len__, None, owner), value)
        elif inspect.isfunction(value) and not is_installed(value.__globals__.get("__name__")):
            self._search_code(value)
        elif _is_searched(value):
            self._objects.append((path, value))
            for method in _implied_methods(type(value)):
                self._search_code(method)
        elif callable(value):
            for part in run_by(value):
                self._visit(path, part)

    def _search_items(self, length: Cell, container: Any) -> None:
        path = length.path
        if not isinstance(container, tuple):
            shorten = functools.partial(_truncate, container)
            self.cells.append(length._replace(put=shorten))
        if isinstance(container, set) or len(container) > MOST_ITEMS:
            return
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            get = functools.partial(_item, container, key)
            if isinstance(container, tuple):
                self._visit(f"{path}[{key}]", get(), length)
            else:
                put = functools.partial(operator.setitem, container, key)
                self._add(length._replace(path=f"{path}[{key!r}]", get=get, put=put))

    def _search_code(self, function: Any) -> None:
        if not self._is_new(function, "code"):
            return
        names = names_in(function.__code__)
        self.reads |= names.reads
        self._writes |= names.writes
        if is_installed(function.__globals__.get("__name__")):
            return  # A package's globals are its own bookkeeping.
        for name in names.outer_writes:
            self._add_outer(function, name, "written")
        for name, *attributes in names.outer_reads:
            value = self._add_outer(function, name, "read")
            # A module is too large to search by name alone, and `random` names many things.
            while inspect.ismodule(value) and attributes and attributes[0] != CALLED:
                module, attribute = value, attributes.pop(0)
                name, value = f"{name}.{attribute}", getattr(module, attribute, None)
                if is_installed(module.__name__):
                    self._visit(name, _bound_to(value))
                else:
                    self._add_attribute(name, module, attribute, "read")
            if attributes[:1] == [CALLED] and any(value is each for each in _MAKES_GENERATOR):
                self.unseeded = f"{name}()"

    def _add_outer(self, function: Any, name: str, use: Use) -> Any:
        """Adds the cell of a global or closed-over name, and returns its value."""
        code, scope = function.__code__, function.__globals__
        if name in code.co_freevars:
            holder = function.__closure__[code.co_freevars.index(name)]
            get = functools.partial(_contents, holder)
            put = functools.partial(_set_attribute, holder, "cell_contents")
        elif name in scope:
            holder, get = scope, functools.partial(scope.get, name, MISSING)
            put = functools.partial(operator.setitem, scope, name)
        else:
            return None  # A builtin, or a local of the function that a nested one closes over.
        if self._is_new(holder, name, use):
            self._add(Cell(name, use, get, put))
        return get()

    def _search_attributes(self, path: str, value: Any) -> None:
        own = set(getattr(value, "__dict__", ()))
        members = _user_members(value if isinstance(value, type) else type(value))
        # An attribute that the code both reads and sets may not exist yet.
        settable = self._writes if members or not isinstance(value, _KERAS_OBJECTS) else ()
        for name in sorted((self.reads | self._writes) & {*own, *members, *settable}):
            if (function := _function_of(members.get(name))) is not None:
                self._search_code(function)
            elif name in own or not hasattr(getattr(type(value), name, None), "__get__"):
                use: Use = "read" if name in self.reads else "written"
                self._add_attribute(f"{path}.{name}", value, name, use)
        # A model's other attributes are mostly the trainer's bookkeeping.
        if isinstance(value, _KERAS_OBJECTS) and not isinstance(value, keras.Model):
            for name in sorted(own):
                if not name.startswith("_") or name == "_learning_rate":
                    self._add_attribute(f"{path}.{name}", value, name, "read by Keras")

    def _add_attribute(self, path: str, owner: Any, name: str, use: Use) -> None:
        if self._is_new(owner, name, use):
            get = functools.partial(getattr, owner, name, MISSING)
            self._add(Cell(path, use, get, functools.partial(_set_attribute, owner, name), owner))


def _is_searched(value: Any) -> bool:
    """Whether it is an object or a class whose attributes belong to the user."""
    if isinstance(value, type):
        return not is_installed(value.__module__)
    is_record = isinstance(value, (types.SimpleNamespace, argparse.Namespace))
    if is_record or dataclasses.is_dataclass(value) or isinstance(value, _KERAS_OBJECTS):
        return True
    return not is_installed(type(value).__module__)


def _is_framework(cls: type) -> bool:
    root = cls.__module__.partition(".")[0]
    return root in _FRAMEWORKS or root in sys.stdlib_module_names


def _user_members(cls: type) -> dict[str, Any]:
    """What the class defines, apart from what it inherits from Keras or an engine."""
    own = [base for base in reversed(cls.__mro__) if not _is_framework(base)]
    return {name: member for base in own for name, member in vars(base).items()}


def _implied_methods(cls: type) -> list[Any]:
    """Those that run in a step though the user's code never names them, as `call` does."""
    inherited = {name for base in filter(_is_framework, cls.__mro__) for name in vars(base)}
    names = _OF_A_MODEL if issubclass(cls, keras.Model) else {*inherited, "__call__"} - _NEVER
    # Each definition counts, since `super()` reaches those that are overridden.
    found = (
        _function_of(vars(base).get(name))
        for base in cls.__mro__
        if not _is_framework(base)
        for name in names.intersection(vars(base))
    )
    return [function for function in found if function is not None]


def _function_of(member: Any) -> Any:
    """The function behind a method or a property."""
    for name in ("fget", "__func__"):
        member = getattr(member, name, member)
    member = inspect.unwrap(member)
    return member if inspect.isfunction(member) else None


def _bound_to(value: Any) -> Any:
    return value.__self__ if inspect.isroutine(value) and hasattr(value, "__self__") else None


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key, MISSING)
    return container[key] if -len(container) <= key < len(container) else MISSING


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return MISSING


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    if value is MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _truncate(container: Any, length: int) -> None:
    if isinstance(container, (dict, list)):
        keys = list(container) if isinstance(container, dict) else range(len(container))
        for key in reversed(keys[length:]):
            del container[key]


def _truncate_after(log: list[Any], last: Any) -> None:
    while log and log[-1] is not last:
        log.pop()
