"""Records the results of a function's host calls, so that a second run can reuse them."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from multigrad.base.errors import Refusal, RefusedValue
from multigrad.base.keras_internals import is_building
from multigrad.base.mode import changed, mode

Result = TypeVar("Result")
Entry = tuple[str, Any, BaseException | None]  # A label, and the result or the error that it got.


def once(label: str, compute: Callable[[], Result]) -> Result:
    """Returns `compute()`, or the result that it first gave if the enclosing function is being run again."""
    journal = mode().journal
    # Only the first run builds a layer.
    return compute() if journal is None or is_building() else journal(label, compute)


def writing_to(entries: list[Entry]) -> Callable[..., Any]:
    """The mode's `journal` for a first run."""
    outer = mode().journal

    def write(label: str, compute: Callable[[], Result]) -> Result:
        try:
            with changed(journal=outer):
                result = once(label, compute)
        except BaseException as error:  # The function may catch it, and take another way.
            entries.append((label, None, error))
            raise
        entries.append((label, result, None))
        return result

    return write


def reading_from(entries: Iterator[Entry]) -> Callable[..., Any]:
    """The mode's `journal` for a later run."""

    def read(label: str, _: object) -> Any:
        written, result, error = next(entries, ("", None, None))
        if written != label:
            raise other_run(f"made other calls of {label[:1].lower()}{label[1:]}")
        if error is not None:
            raise error
        return result

    return read


def other_run(what: str) -> Refusal:
    """The error for a function that did `what` when it was run again."""
    return RefusedValue.of(
        "impure",
        f"On this backend, a pullback, forward mode and a Jacobian run the function again, and it {what}. "
        "Draw from a `SeedGenerator` or a key, and not from NumPy or the engine's own generator. Pass any "
        "value that changes as an argument.",
    )
