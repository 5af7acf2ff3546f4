"""Makes a compiled function treat Python values as one that runs each time would.

A compiler runs the function's Python code once, and keeps what it saw. So if other code changes a
value that the function reads, it is compiled again. If the function itself changes one, keeps a
tensor or draws in Python, it is refused, on every backend alike.
"""

import numbers
import warnings
from collections.abc import Callable, Container
from functools import partial
from types import CodeType
from typing import Any, NoReturn, TypeVar

import keras
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.frames import noting_code, objects_being_built
from multigrad.base.hooks import NEW_VARIABLES
from multigrad.base.keras_internals import (
    TRAINABLE,
    existing_global_seed,
    own_value,
    own_weights,
    sublayers,
)
from multigrad.base.mode import mode
from multigrad.variables.cells import MISSING, PLAIN, Cell, Change, Use, put_back
from multigrad.variables.compiled_code import new_variable_refusal
from multigrad.variables.reach import Reach, attribute_cell

Result = TypeVar("Result")
_SHORT_LIFE, _MANY_COMPILATIONS = 1000, 5  # In calls, and in short lives that follow one another.


class PythonState:
    """The Python values within reach of a function that is compiled.

    Args:
        label: Names the function in errors.
        reach: From the function, and the objects that it is given.
        remedy: Ends each refusal, and says how to keep the function from being compiled.

    Attributes:
        calls: How often the compiled function has been called, which its owner counts.
        layers: Those within reach.
        metrics: Likewise.
        attributes_read: The names of the attributes that the user's code may read.
    """

    def __init__(self, label: str, reach: Reach, remedy: str) -> None:
        self.label, self.remedy, self.attributes_read = label, remedy, reach.reads
        self.layers, self.metrics = reach.instances(keras.Layer), reach.instances(keras.Metric)
        self.calls = self._short_lives = 0
        self._reach, self._has_unseen = reach, reach.has_unseen_changes
        self._attributes_written = reach.writes
        self._read, self._others = reach.values("read"), reach.values("not read")
        self._unbuilt = {id(x) for x in self.layers if not (x.built or isinstance(x, keras.Model))}
        self._changed: str | None = None
        self._flagged: set[int] = set()
        self._use_of_flags: Use = "read"

    def watch_layers(self, use: Use) -> None:
        """Watches which layers and weights are trainable. With "read", the function may not change that."""
        self._use_of_flags = use
        for layer in self.layers:
            self._watch_flag(layer)
            if isinstance(layer, keras.Sequential):
                self._read.add(Cell(layer.name, "read by a library", partial(_count_layers, layer)))
        for weight in (each for layer in self.layers for each in own_weights(layer)):
            self._watch_flag(weight)

    def watch_variable(self, variable: keras.Variable) -> None:
        """Watches whether a variable that the function reads is trainable, or is the global seed."""
        self._watch_flag(variable)
        if variable is getattr(existing_global_seed(), "state", None):
            self._read.add(Cell("Keras's global seed", "read by a library", existing_global_seed))

    def hold_as_constant(self, variable: keras.Variable) -> None:
        """Watches a variable whose value a stateless engine has compiled in, so that a write recompiles."""
        self._read.add(Cell(variable.path, "read by a library", partial(own_value, variable)))

    def _watch_flag(self, part: keras.Layer | keras.Variable) -> None:
        if id(part) not in self._flagged:
            self._flagged.add(id(part))
            cell = attribute_cell(f"{part.name}.trainable", part, TRAINABLE, self._use_of_flags)
            self._read.add(cell._replace(put=partial(setattr, part, "trainable")))

    def succeed(self, earlier: "PythonState") -> None:
        """Takes the place of a state that is outdated, and warns if that keeps happening."""
        self._short_lives = earlier._short_lives + 1 if earlier.calls < _SHORT_LIFE else 0
        if self._short_lives == _MANY_COMPILATIONS:
            warnings.warn(
                f"{self.label} can reach `{earlier._changed}`, which keeps changing. On most "
                "backends, each change compiles it again. Keep that value in a `keras.Variable`.",
                stacklevel=2,
            )

    def changed_from_outside(self) -> str | None:
        """Returns the path of a value that changed since the function ran, if any. It must then recompile."""
        for cell, _, _ in self._read.changes():
            self._changed = cell.path
        return self._changed

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls the function. Refuses what that does to Python values, and undoes it."""
        self._others.changes()  # Other code is free to draw, and to empty a log.
        with NEW_VARIABLES.by(self._make_variable):
            if self._has_unseen:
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
        put_back(self._read.changes() + self._others.changes())

    def _make_variable(self, make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Refuses a new variable, unless it is for an optimizer, or a layer that outlives the function."""
        known, built = set(map(id, self.layers)), objects_being_built()
        is_kept = any(id(each) in known or isinstance(each, keras.Optimizer) for each in built)
        if not is_kept and not mode().is_made_outside:
            raise new_variable_refusal(self.label)
        make(*args, **kwargs)

    def _refuse_unseen_changes(self, ran: Container[CodeType]) -> None:
        """Refuses a run that made an unseeded generator or advanced an iterator, which no cell shows."""
        if name := self._reach.unseeded_generator_in(ran):
            self._refuse_draw(f"{name}()")
        if path := self._reach.iterator_advanced_in(ran):
            self._refuse(
                f"takes the next item of `{path}`",
                f"Make that part of the data, or count in a `keras.Variable`, {self.remedy}",
            )
        self._has_unseen = False

    def _refuse_changes(self, faults: list[Change]) -> NoReturn:
        put_back(faults)
        self._changed = (cell := faults[0][0]).path
        if cell.use == "drawn from":
            self._refuse_draw(cell.path)
        if _holds_tensor(faults[0][2]):
            self._refuse(
                f"keeps a tensor in `{cell.path}`",
                f"Return it, assign it to a `keras.Variable`, {self.remedy}",
            )
        self._refuse(
            f"changes `{cell.path}`, which it also reads",
            f"Keep that value in a `keras.Variable` and branch on it with `keras.ops.cond`, fill a cache "
            f"beforehand, {self.remedy}",
        )

    def _is_fault(self, cell: Cell, old: Any, new: Any) -> bool:
        if cell.use == "drawn from":
            return True
        # Keras changes some of its own. A step may freeze a layer, which is then compiled again.
        if cell.use == "read by a library":
            return cell.path.rpartition(".")[2] in self._attributes_written - {"trainable"}
        if _holds_tensor(new):
            return True
        if cell.use == "written" or id(cell.owner) in self._unbuilt:
            return False
        # A metric or an optimizer may set itself up at its first use, and any code may fill a cache.
        if isinstance(cell.owner, (keras.Metric, keras.Optimizer)) and (old is MISSING or not old):
            return isinstance(old, numbers.Number) and not isinstance(old, bool)
        return not (old is None or old is MISSING) or isinstance(new, PLAIN)

    def _refuse_draw(self, path: str) -> NoReturn:
        self._refuse(
            f"draws random numbers from `{path}`",
            f"Draw with `multigrad.random` and a `keras.random.SeedGenerator`, {self.remedy}",
        )

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        raise RefusedValue.of(
            "impure",
            f"{self.label} {what}, but on most backends its Python code runs only while it is "
            f"compiled, and not for each call or step. {remedy}",
        )


def _count_layers(model: keras.Sequential) -> int:
    return len(sublayers(model))


def _holds_tensor(value: Any) -> bool:
    leaves = nests.flatten(value)[0]
    return any(ops.is_tensor(x) and not isinstance(x, keras.Variable) for x in leaves)
