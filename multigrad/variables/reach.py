"""Finds the Python values that a function can reach, without running it.

The search goes by the names in the user's code. It follows globals, closures, containers, and each
attribute or method that some code it has found names. Each place that holds a value becomes a `Cell`,
which costs one call to read again.

`PythonState` compares the cells between steps and across a run. Foreign code uses them to know when to trace
again, to undo what a trace did, and to give a compiled call the values that it was traced with.
"""

import argparse
import collections
import dataclasses
import functools
import inspect
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from keras import ops
from multigrad.base.bytecode import CALLED, is_installed, names_in
from multigrad.base.keras_internals import FRAMEWORKS, TRAINABLE, is_ours, own_weights, sublayers
from multigrad.engine.plugin import plugin
from multigrad.variables.cells import MISSING, Cell, Use, Values

MOST_ITEMS, MOST_BYTES = 256, 4096  # Of a larger container or array, the contents are not watched.
_MOST_BYTES_IF_THOROUGH, _SAMPLES = 2**20, 256
_ENTROPY = random.SystemRandom.getrandbits.__code__  # Where NumPy gets a seed if it is given none.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SEEDED_BY_ARGUMENT = (np.random.RandomState, random.Random)
_FRAMEWORKS = ("builtins", "abc", "typing", "multigrad", "flax", *FRAMEWORKS)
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
_NO_SETTING = {"build", "call_signature_parameters", "name", "supports_jit"}  # Of a Keras object.
_SETTINGS = {"_dtype_policy", "_learning_rate"}  # Private ones, behind a property.
_TRANSFORMS = ("multigrad.transforms.", "multigrad.variables.functional")
_NEVER = {"__init__", "build", "get_config", "from_config"}


@functools.singledispatch
def run_by(value: Any) -> Iterable[Any]:
    """The user's functions and values that a library's callable runs as part of its caller."""
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    return () if wrapped is None else (wrapped,)


run_by.register(
    functools.partial, lambda value: (value.func, *value.args, *value.keywords.values())
)
run_by.register(types.MethodType, lambda value: (value.__func__, value.__self__))


@run_by.register(types.FunctionType)
def _run_by_function(function: Any) -> Iterable[Any]:
    """Finds the user's function in the closure of one that a transform has returned."""
    is_transform = function.__globals__.get("__name__", "").startswith(_TRANSFORMS)
    closed = map(_contents, function.__closure__ or ()) if is_transform else ()
    return (*run_by.dispatch(object)(function), *filter(callable, closed))


class Vocabulary(NamedTuple):
    """The attributes that some code reads, writes, and calls `next` on."""

    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()
    advanced: frozenset[tuple[str, types.CodeType]] = frozenset()

    def including(self, others: Iterable["Vocabulary"]) -> "Vocabulary":
        return Vocabulary(*(own.union(*more) for own, *more in zip(self, *others, strict=True)))


class Reach:
    """The cells within reach of some named values.

    Args:
        roots: Functions and other values, each with its path.
        records: Objects, each with its path and the attributes to watch whether or not code names them.
        is_thorough: Whether to also watch arrays of up to 1 MB, a sample of each larger one, the items of
            sets and queues, and the public attributes of an installed package's objects.
        contents: Gives all that another library's container holds, or `None` for any other object.
        names: Those of other code that can reach the same values.
        stops_at_layers: Whether to list layers in `frontier`, for another search to `include`.

    Attributes:
        reads: The names of the attributes that the user's code reads.
        writes: Those that it sets, or adds to.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        records: Iterable[tuple[str, Any, Iterable[str]]] = (),
        is_thorough: bool = False,
        contents: Callable[[Any], tuple[Any, ...] | None] = lambda _: None,
        names: Vocabulary = Vocabulary(),  # noqa: B008
        stops_at_layers: bool = False,
    ) -> None:
        self.cells: list[Cell] = []
        self.reads, self.writes = set(names.reads), set(names.writes)
        self.functions: list[Any] = []  # Those whose code was searched.
        self.frontier: list[tuple[str, keras.Layer]] = []
        self._is_thorough, self._stops_at_layers = is_thorough, stops_at_layers
        self._parts: Sequence[Reach] = ()
        self._by_kind: dict[str, Values] = {}
        # The code that may make a generator with no seed, the name that it calls, and whether it surely does.
        self._generator_makers: dict[types.CodeType, tuple[str, bool]] = {}
        self._advanced = set(names.advanced)
        self._seen: dict[Any, Any] = {}  # It keeps each value alive, and so its `id` taken.
        self._objects: list[tuple[str, Any]] = []
        for path, owner, attributes in records:
            own = vars(owner)
            self.cells.append(Cell(path, "read", own.__len__, functools.partial(_truncate, own)))
            for name in attributes:
                self._add_attribute(f"{path}.{name}", owner, name, "read")
        for path, value in roots:
            self._visit(path, value)
            if inspect.isfunction(value):  # A root counts even if a package has installed it.
                self._search_code(inspect.unwrap(value))
        searched = None
        while searched != (size := (len(self._objects), len(self.reads), len(self.writes))):
            searched = size  # Each method may name more attributes, of any object.
            for path, value in list(self._objects):
                self._search_attributes(path, value)
        for path, value in self._objects:
            if contents(value) is not None:
                self.cells.append(
                    Cell(path, "read by a library", functools.partial(contents, value))
                )
        if "rvs" in self.reads:  # How SciPy draws from NumPy's generator.
            self._visit("scipy.stats", np.random.random)
        self._advancers = {
            code: cell.path
            for name, code in self._advanced
            for cell in self.cells
            if name == cell.path.rpartition(".")[2] and isinstance(cell.get(), Iterator)
        }
        advanced = frozenset(self._advanced)
        self.names = Vocabulary(frozenset(self.reads), frozenset(self.writes), advanced)

    def include(self, parts: Sequence["Reach"]) -> None:
        """Takes in the searches below the `frontier`. Their cells show in `values`, and not in `cells`."""
        self._parts = parts
        for part in parts:
            self._generator_makers |= part._generator_makers
            self._advancers |= part._advancers

    def values(self, *kinds: Literal["read", "not read", "trainable"]) -> Values:
        """The present values of these kinds of cell. The last is that flag of each layer and weight."""
        return Values.joined(each._sorted(kind) for each in (self, *self._parts) for kind in kinds)

    def _sorted(self, kind: str) -> Values:
        if kind not in self._by_kind:
            if kind == "trainable":
                parts = *self._own(keras.Layer), *self._own_variables()
                cells = [attribute_cell(each.name, each, TRAINABLE, "read") for each in parts]
            else:
                cells = [x for x in self.cells if x.use.startswith("read") == (kind == "read")]
            self._by_kind[kind] = Values(cells)
        return self._by_kind[kind]

    @property
    def has_unseen_changes(self) -> bool:
        """Whether some code may make a generator or advance an iterator, which no cell shows."""
        return bool(self._generator_makers or self._advancers)

    def unseeded_generator_in(self, ran: Container[types.CodeType]) -> str | None:
        """The name by which some of the code that ran made a generator with no seed."""
        for code, (name, is_unseeded) in self._generator_makers.items():
            if code in ran and (is_unseeded or _ENTROPY in ran):
                return name
        return None

    def iterator_advanced_in(self, ran: Container[types.CodeType]) -> str | None:
        """The path of an iterator that outlives some of the code that ran and called `next` on it."""
        return next((path for code, path in self._advancers.items() if code in ran), None)

    def instances(self, cls: type) -> list[Any]:
        return [value for each in (self, *self._parts) for value in each._own(cls)]

    def variables(self) -> list[keras.Variable]:
        """Returns the variables that the code names, and the weights of its layers."""
        return [variable for each in (self, *self._parts) for variable in each._own_variables()]

    def _own(self, cls: type) -> list[Any]:
        return [value for _, value in self._objects if isinstance(value, cls)]

    def _own_variables(self) -> list[keras.Variable]:
        named = [value for value in self._seen.values() if isinstance(value, keras.Variable)]
        return named + [each for layer in self._own(keras.Layer) for each in own_weights(layer)]

    def includes(self, value: Any) -> bool:
        return any(each is value for each in self._seen.values())

    def _is_new(self, value: Any, *key: Any) -> bool:
        is_new = (id(value), *key) not in self._seen
        self._seen[id(value), *key] = value
        return is_new

    def _add(self, cell: Cell) -> None:
        self.cells.append(cell)
        if self._is_thorough and _forgets(items := cell.get()) and len(items) <= MOST_ITEMS:
            get = functools.partial(frozenset if isinstance(items, set) else tuple, items)
            self.cells.append(Cell(cell.path, "written", get, functools.partial(_refill, items)))
            if cell.use == "written":
                return
        if cell.use != "written":
            self._visit(cell.path, cell.get(), cell)
        elif isinstance(log := cell.get(), (list, collections.deque)):
            last = Cell(cell.path, "written", functools.partial(_item, log, -1), container=log)
            self.cells.append(last._replace(put=functools.partial(_truncate_after, log)))
        elif _is_searched(log):  # Its `add` or `append` is the user's own.
            self._visit(cell.path, log)

    def _visit(self, path: str, value: Any, within: Cell | None = None) -> None:
        use: Use = within.use if within else "read"
        owner = within.owner if within else None
        is_container = isinstance(value, (dict, list, tuple, set, collections.deque, np.ndarray))
        if not self._is_new(value, use if is_container else None):
            return
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            get, put = functools.partial(pickle.dumps, value), functools.partial(_rewind, value)
            self.cells.append(Cell(path, "drawn from", get, put))
        elif isinstance(source := _bound_to(value), _GENERATORS):
            self._visit(path, source)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= (_MOST_BYTES_IF_THOROUGH if self._is_thorough else MOST_BYTES):
                self.cells.append(Cell(path, use, value.tobytes, None, owner))
            elif self._is_thorough:
                places = np.linspace(0, value.size - 1, _SAMPLES, dtype=int)
                self.cells.append(
                    Cell(path, use, lambda: value.flat[places].tobytes(), None, owner)
                )
        elif ops.is_tensor(value) and plugin().edits_of(value) is not None:
            self.cells.append(
                Cell(path, use, functools.partial(plugin().edits_of, value), None, owner)
            )
        elif is_container:
            self._search_items(Cell(path, use, value.__len__, None, owner, container=value), value)
        elif inspect.isfunction(value) and not is_installed(value.__globals__.get("__name__")):
            self._search_code(value)
        elif self._stops_at_layers and isinstance(value, keras.Layer):
            self.frontier.append((path, value))
        elif _is_searched(value):
            self._objects.append((path, value))
            for method in _implied_methods(type(value)):
                self._search_code(method)
            for layer in sublayers(value) if isinstance(value, keras.Layer) else ():
                self._visit(layer.name, layer)
        else:
            for part in run_by(value) if callable(value) else ():
                self._visit(path, part)
            if self._is_thorough and _is_a_package_s(value):
                self._objects.append((path, value))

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
        self.writes |= names.writes
        self._advanced |= {(name, function.__code__) for name in names.advanced}
        self.functions.append(function)
        if is_installed(function.__globals__.get("__name__")):
            return  # A package's globals are its own bookkeeping.
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(f"{function.__name__}.defaults", default)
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
            is_bare = attributes[:1] == [CALLED] and any(value is x for x in _SEEDED_BY_ARGUMENT)
            if is_bare or value is np.random.default_rng:
                self._generator_makers[function.__code__] = name, is_bare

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
            return None  # A builtin.
        if self._is_new(holder, name, use):
            self._add(Cell(name, use, get, put))
        return get()

    def _search_attributes(self, path: str, value: Any) -> None:
        own = set(getattr(value, "__dict__", ()))
        if not _is_searched(value):
            for name in sorted(name for name in own if not name.startswith("_")):
                if name in self.reads:
                    self._add_attribute(f"{path}.{name}", value, name, "read by a library")
                elif (id(value), name, "read") not in self._seen and self._is_new(value, name):
                    self.cells.append(
                        attribute_cell(f"{path}.{name}", value, name, "read by a library")
                    )
            return
        cls = value if isinstance(value, type) else type(value)
        members = {name for base in user_classes(cls) for name in vars(base)}
        # An attribute that the code both reads and sets may not exist yet.
        settable = self.writes if members or not isinstance(value, _KERAS_OBJECTS) else ()
        for name in sorted((self.reads | self.writes) & {*own, *members, *settable}):
            functions = _definitions(cls, {name})
            for function in functions:
                self._search_code(function)
            if not functions and (name in own or _is_plain_data(getattr(type(value), name, None))):
                use: Use = "read" if name in self.reads else "written"
                self._add_attribute(f"{path}.{name}", value, name, use)
        # A model's other attributes are mostly the trainer's bookkeeping.
        if isinstance(value, _KERAS_OBJECTS) and not isinstance(value, keras.Model):
            for name in sorted(own):
                if name in _SETTINGS or not (name.startswith("_") or name in _NO_SETTING):
                    self._add_attribute(f"{path}.{name}", value, name, "read by a library")

    def _add_attribute(self, path: str, owner: Any, name: str, use: Use) -> None:
        if self._is_new(owner, name, use):
            self._add(attribute_cell(path, owner, name, use))


def attribute_cell(path: str, owner: Any, name: str, use: Use) -> Cell:
    get = functools.partial(getattr, owner, name, MISSING)
    own = getattr(owner, "__dict__", None)  # That of a class is no dict.
    entry = (own, name) if isinstance(own, dict) and name in own else None
    return Cell(path, use, get, functools.partial(_set_attribute, owner, name), owner, entry)


def _is_searched(value: Any) -> bool:
    """Whether the value is an object or a class whose attributes belong to the user."""
    if isinstance(value, type):
        return not is_installed(value.__module__)
    is_record = isinstance(value, (types.SimpleNamespace, argparse.Namespace))
    if is_record or dataclasses.is_dataclass(value) or isinstance(value, _KERAS_OBJECTS):
        return True
    return not is_installed(type(value).__module__)


def _is_a_package_s(value: Any) -> bool:
    """Whether the value is a third-party object with attributes, other than a tensor."""
    root = type(value).__module__.partition(".")[0]
    is_plumbing = root in sys.stdlib_module_names or is_ours(root)
    return hasattr(value, "__dict__") and not (is_plumbing or hasattr(type(value), "dtype"))


def _is_framework(cls: type) -> bool:
    root = cls.__module__.partition(".")[0]
    return root in _FRAMEWORKS or root in sys.stdlib_module_names


def user_classes(cls: type) -> list[type]:
    """The class and its bases, apart from those of Keras, an engine or Python."""
    return [base for base in cls.__mro__ if not _is_framework(base)]


def _implied_methods(cls: type) -> list[Any]:
    """Returns the user's methods that a step runs without naming them, such as `call`."""
    if issubclass(cls, keras.Model):
        return _definitions(cls, _OF_A_MODEL)
    bases = filter(_is_framework, cls.__mro__) if issubclass(cls, _KERAS_OBJECTS) else ()
    return _definitions(
        cls, {"__call__", *(name for base in bases for name in vars(base))} - _NEVER
    )


def _definitions(cls: type, names: set[str]) -> list[Any]:
    """The user's methods of these names. One that is overridden counts, since `super()` reaches it."""
    members = (vars(base)[x] for base in user_classes(cls) for x in names & vars(base).keys())
    return [function for function in map(_function_of, members) if function is not None]


def _is_plain_data(member: Any) -> bool:
    """Whether an attribute of a class runs no code when it is read. A slot runs none."""
    return isinstance(member, types.MemberDescriptorType) or not hasattr(member, "__get__")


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


def _rewind(generator: Any, pickled: bytes) -> None:
    earlier = pickle.loads(pickled)
    if isinstance(generator, np.random.Generator):
        generator, earlier = generator.bit_generator, earlier.bit_generator
    generator.__setstate__(earlier.__getstate__())


def _forgets(value: Any) -> bool:
    """Whether adding to the container can't be undone by cutting its end off."""
    return isinstance(value, set) or (isinstance(value, collections.deque) and bool(value.maxlen))


def _refill(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _truncate(container: Any, length: int) -> None:
    if not isinstance(container, set):
        keys = list(container) if isinstance(container, dict) else range(len(container))
        for key in reversed(keys[length:]):
            del container[key]


def _truncate_after(log: Any, last: Any) -> None:
    while log and log[-1] is not last:
        log.pop()
