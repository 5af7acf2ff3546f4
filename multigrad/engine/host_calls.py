"""Calls into Python from any engine, and carries exceptions back out.

A compiled step reports a failed callback as the engine's own error, with only the text. So the text
holds a marker by which the original exception can be found again.
"""

import collections
import contextlib
import contextvars
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from multigrad.base.flags import setting
from multigrad.base.keras_internals import outside_scopes
from multigrad.engine.float_env import ordinary_floats
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import ResultSpec, Tensor

_MARKER = re.compile(r"\[multigrad failure (\d+)\]")
_NOTE = "Raised on the host, in: "
_activity = 0
_last_noisy: list[str] = []
_values_are_made_up = contextvars.ContextVar("values_are_made_up", default=False)
_numbers = itertools.count(1)
_recent: collections.deque[tuple[int, BaseException]] = collections.deque(maxlen=8)


def call_host(
    label: str,
    function: Callable[..., Sequence[np.ndarray]],
    inputs: Sequence[Tensor],
    results: Sequence[ResultSpec],
) -> list[Tensor]:
    """Returns `function(*arrays)` as tensors. The arrays may be views, and must not be changed."""
    if _values_are_made_up.get():
        raise NotImplementedError(f"{label} is never called on made-up values.")
    note_activity()

    def run(arrays: Sequence[np.ndarray], compiled: bool) -> Sequence[np.ndarray]:
        note_activity()
        try:
            try:
                if not compiled:
                    with outside_scopes():  # As on the thread that a compiled step calls from.
                        return function(*arrays)
                with ordinary_floats():
                    return function(*arrays)
            except Exception as error:
                if plugin().is_end_of_data(error):  # Keras would end the epoch without a word.
                    raise RuntimeError(f"{label} raised {type(error).__name__}.") from error
                raise
        except BaseException as error:
            if compiled:
                raise _stand_in(label, error) from error
            error.add_note(f"{_NOTE}{label}.")
            raise

    return list(plugin().host_call(label, run, inputs, results))


def on_made_up_values() -> contextlib.AbstractContextManager[None]:
    """A block in which a host call fails before it reaches the user's code."""
    return setting(_values_are_made_up, True)


def note_activity() -> None:
    global _activity
    _activity += 1


def note_noisy_gradient(label: str) -> None:
    global _last_noisy
    _last_noisy = [label]


def last_noisy_gradient() -> list[str]:
    """Holds the label of the op that last gave a random gradient, if any. Each time gives a new list."""
    return _last_noisy


def noisy_gradient_refusal(label: str, method: str) -> str:
    return (
        f"{label} has a random gradient, from SPSA, and {method} needs an exact one. Use SGD or Adam, or "
        "finite differences."
    )


def host_activity() -> int:
    """A number that changes whenever a host call is traced or run, on any thread."""
    return _activity


def _stand_in(label: str, error: BaseException) -> Exception:
    number = next(_numbers)
    _recent.append((number, error))
    return RuntimeError(
        f"{label} failed with {type(error).__name__}: {error}\n[multigrad failure {number}]"
    )


@contextlib.contextmanager
def raising_original_errors() -> Iterator[None]:
    """Turns what an engine or Keras made of an exception in host code back into that exception."""
    before = sys.exception()
    try:
        yield
    except BaseException as error:
        if (original := original_error(error, before)) is error:
            raise
        raise original from original.__cause__


def original_error(error: BaseException, before: BaseException | None) -> BaseException:
    """The exception from host code that was reported as `error`, or else `error` itself.

    `before` is the exception that was already being handled when the step began.
    """
    numbers = {int(number) for number in _MARKER.findall(str(error))}
    for number, original in list(_recent):
        if number in numbers:
            _recent.clear()  # Tracebacks hold arrays.
            return original
    cause: BaseException | None = error
    while cause is not None and cause is not before:  # Keras rewraps at each layer.
        if any(note.startswith(_NOTE) for note in getattr(cause, "__notes__", ())):
            return cause
        cause = cause.__context__
    return error
