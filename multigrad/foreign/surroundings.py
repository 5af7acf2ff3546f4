"""The Python values that foreign code reads, and those in which it leaves tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

from multigrad.base.errors import Refusal, RefusedValue
from multigrad.base.keras_internals import all_layers, call_context, compiled_metrics
from multigrad.engine.guests import Guest
from multigrad.engine.host_calls import own_callers
from multigrad.variables.cells import Cell, Values, are_equal
from multigrad.variables.reach import Reach
from multigrad.variables.step import Step


class Surroundings:
    """Watches the Python values that foreign code read when it was traced.

    Args:
        written: The paths of the values that the code sets by itself. Changes to those are ignored.
    """

    def __init__(self, label: str, guest: Guest, reach: Reach, written: set[str]) -> None:
        self.label, self.guest, self.written = label, guest, written
        self._traced = [(x, x.get()) for x in reach.cells if x.use.startswith("read")]
        self._values = Values(cell for cell, _ in self._traced)
        self._changed: str | None = None

    def changed(self) -> str | None:
        """The path of a value that other code has changed, which outdates the trace for good."""
        with self.guest.lock:
            for cell, _, _ in self._values.changes():
                if cell.path not in self.written:
                    self._changed = cell.path
        return self._changed

    def take_changes_as_own(self) -> None:
        """Adds the latest changes to `written`. Code with state may set a value that no trace set."""
        self.written.update(cell.path for cell, _, _ in self._values.changes())

    def require_unchanged(self) -> None:
        if path := self.changed():
            raise self._refusal(path, "its forward and its gradient")

    def as_traced(self) -> list[tuple[Cell, Any]]:
        """The earlier value of each cell that has changed."""
        if not self.changed():
            return []
        with self.guest.lock:
            pairs = [(cell, old) for cell, old in self._traced if cell.path not in self.written]
            pairs = [(cell, old) for cell, old in pairs if not are_equal(old, cell.get())]
        for cell, _ in pairs:
            if not cell.can_swap:
                raise self._refusal(cell.path, "its call and the end of the compiled function")
        return pairs

    def _refusal(self, path: str, when: str) -> Refusal:
        return RefusedValue.of(
            "impure",
            f"{self.label} reads `{path}`, which changed between {when}. Pass that value as an input, or "
            "as a plain option.",
        )


def refuse_readers(label: str, function: Any, left: Sequence[Cell]) -> None:
    """Refuses a model whose own code looks where the function leaves tensors, and would find old ones."""
    reach = Reach(_running_code())
    for cell in left:
        if cell.container is not None:
            is_read = reach.includes(cell.container)
        else:
            is_near = cell.owner is None or any(map(reach.includes, (function, cell.owner)))
            is_read = is_near and _is_named(cell, reach)
        if is_read:
            raise RefusedValue.of(
                "closure",
                f"{label} leaves a tensor in `{cell.path}`, which the model reads. Only results carry "
                "values and gradients out of foreign code, so return it.",
            )


def _is_named(cell: Cell, reach: Reach) -> bool:
    if cell.owner is None:  # A global, or a closed-over name.
        return any(each.path == cell.path and each.use == "read" for each in reach.cells)
    return cell.path.rpartition(".")[2] in reach.reads


def _running_code() -> Iterator[tuple[str, Any]]:
    if (outermost := getattr(call_context(), "entry_layer", None)) is not None:
        yield from ((each.name, each) for each in all_layers(outermost))
    for step in own_callers():
        if isinstance(step, Step):
            model, name = step.model, f"{step.kind}_step"
            yield from (("self", model), ("metrics", compiled_metrics(model)))
            yield "loss", getattr(model, "loss", None)
            if not getattr(type(model), name).__module__.startswith("keras."):
                yield name, getattr(type(model), name)
