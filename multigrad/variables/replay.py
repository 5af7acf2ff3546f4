"""Runs a function again for its gradient, in the surroundings that it had."""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras
from keras import ops
from multigrad.base.errors import RefusedValue
from multigrad.base.frames import as_if_in, marked_stack
from multigrad.base.keras_internals import (
    InCallContext,
    autocast_dtype,
    call_context,
    keeping_losses,
)
from multigrad.base.mode import changed, mode
from multigrad.engine import journal
from multigrad.engine.rule import Tensor, Tensors
from multigrad.variables.body_reach import present_reach
from multigrad.variables.cells import Cell, holding
from multigrad.variables.reach import Reach
from multigrad.variables.scope import Scope, current_value, run_unwatched
from multigrad.variables.visits import recorded_runs

Result = TypeVar("Result")


class PythonValues:
    """The values that some code reads, as they are now.

    By the time of a gradient, a name that the user's function closes over may have been bound again, as
    in `for layer in layers: x = checkpoint(lambda x: layer(x))(x)`.
    """

    def __init__(self, reach: Reach) -> None:
        self.layers: list[keras.Layer] = reach.instances(keras.Layer)
        self._values = reach.values("read", "trainable")
        self._forgotten: set[int] = set()

    def forget_changed(self) -> None:
        """Stops tracking the values that the code has just changed itself, such as a count of its calls."""
        self._forgotten |= {id(cell) for cell, _, _ in self._values.differences()}

    def restored(self) -> AbstractContextManager[None]:
        """A block in which the Python values are restored to the recorded ones."""
        return holding(self._outdated())

    def _outdated(self) -> list[tuple[Cell, Any]]:
        changes = self._values.differences()
        pairs = [(cell, old) for cell, old, _ in changes if id(cell) not in self._forgotten]
        for cell, _ in pairs:
            if not cell.can_swap and cell.use == "read":
                raise RefusedValue.of(
                    "impure",
                    f"A function that is computed again for its gradient reads `{cell.path}`, which "
                    "has been edited since. Pass that value as an argument.",
                )
        return [(cell, old) for cell, old in pairs if cell.can_swap]


class Replay:
    """Runs a function more than once in the same surroundings.

    Each `run` gets the mode, call stack and layer context from when the `Replay` was made. Later runs also
    see the Python values as they were after the first. TensorFlow and torch need this for checkpoints.
    """

    def __init__(self) -> None:
        self._mode, self._context, self._dtype = mode(), call_context(), autocast_dtype()
        self._stack = marked_stack() if self._mode.is_rewired else []  # A view goes by it.
        self._values: PythonValues | None = None

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        with InCallContext(self._context, self._dtype):
            if self._values is not None:  # The scopes that watch have seen the first run.
                with self._values.restored(), keeping_losses(self._values.layers):
                    return self._mode.run(as_if_in, self._stack, run_unwatched, function, *args)
            result = self._mode.run(function, *args)
        self._values = PythonValues(self._mode.run(present_reach))
        return result


class Rerun:
    """A function that the engine differentiates by running it again, as it has no pullback to keep.

    The first run is the real one. A later one finds the same values in the variables, assigns none, and
    gets the first one's answers in place of calls to the host.

    Args:
        function: Of tensors.
        present_notes: The names of the plugin's notes that tell of the open traces, and so are never old.

    Attributes:
        variables: Those that the first run read.
        values: What it found in them.
    """

    def __init__(
        self, function: Callable[..., list[Tensor]], present_notes: Container[str] = ()
    ) -> None:
        self._function, self._replay = function, Replay()
        self._runs = [(runs, len(runs)) for runs in recorded_runs()]
        self._present_notes = present_notes
        self._entries: list[journal.Entry] = []
        self.variables: list[keras.Variable] = []
        self.values: list[Tensor] = []

    def first(self, *args: Tensor) -> list[Tensor]:
        """Runs the function for real, and records the variables that it reads and its host calls."""
        scope = Scope(is_differentiated=True)
        results = self._run(scope, journal.writing_to(self._entries), args)
        self.variables = list(scope.reads.values())
        self.values = [ops.copy(current_value(each)) for each in self.variables]
        scope.pass_all_on()
        return results

    def again(self, *args: Tensor, values: Tensors | None = None) -> list[Tensor]:
        """Repeats the first run. `values` replace those of `variables`, to take a gradient by them."""
        pairs = zip(self.variables, values or self.values, strict=True)
        scope, kept = Scope(pairs, is_differentiated=True), [list(runs) for runs, _ in self._runs]
        try:
            for runs, count in self._runs:  # A layer's runs at a place get the same numbers again.
                del runs[count:]
            results = self._run(scope, journal.reading_from(unread := iter(self._entries)), args)
            if next(unread, None):
                raise journal.other_run("made fewer calls of the host")
            return results
        finally:
            scope.take_losses()
            for (runs, _), all_runs in zip(self._runs, kept, strict=True):
                runs[:] = all_runs

    def _run(self, scope: Scope, book: Callable[..., Any], args: Tensors) -> list[Tensor]:
        notes = {name: x for name, x in mode().notes.items() if name in self._present_notes}

        def run() -> list[Tensor]:
            old = {name: x for name, x in mode().notes.items() if name not in self._present_notes}
            with changed(journal=book, notes=old | notes):
                return scope.run(self._function, *args)

        return self._replay.run(run)
