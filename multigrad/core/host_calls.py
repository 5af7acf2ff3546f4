"""Calls into Python from any engine, and carries exceptions back out.

A compiled step reports a failed callback as the engine's own error, with only the text. So the text
holds a marker by which the original exception can be found again.
"""

import collections
import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np
from multigrad.core.contract import ResultSpec, Tensor
from multigrad.core.discovery import plugin

_MARKER = re.compile(r"\[multigrad failure (\d+)\]")
_NOTE = "Raised on the host, in: "
_numbers = itertools.count(1)
_recent: collections.deque[tuple[int, Exception]] = collections.deque(maxlen=8)


def call_host(
    label: str,
    function: Callable[..., Sequence[np.ndarray]],
    inputs: Sequence[Tensor],
    results: Sequence[ResultSpec],
) -> list[Tensor]:
    """Returns `function(*arrays)` as tensors. The arrays may be views, and must not be changed."""

    def run(arrays: Sequence[np.ndarray], compiled: bool) -> Sequence[np.ndarray]:
        try:
            return function(*arrays)
        except Exception as error:
            if compiled:
                raise _stand_in(label, error) from error
            if isinstance(error, StopIteration):  # Keras would take it for the end of the data.
                raise RuntimeError(f"{label} raised StopIteration.") from error
            error.add_note(f"{_NOTE}{label}.")
            raise

    return list(plugin().host_call(label, run, inputs, results))


def _stand_in(label: str, error: Exception) -> Exception:
    number = next(_numbers)
    _recent.append((number, error))
    return RuntimeError(
        f"{label} failed with {type(error).__name__}: {error}\n[multigrad failure {number}] A failed "
        "step destroys the weights on JAX and can leave them half updated on TensorFlow. Pass "
        "`callbacks=[multigrad.callbacks.RollBackOnError()]` to keep them and get the original "
        "exception."
    )


def original_error(error: BaseException) -> Exception | None:
    """The exception from host code that an engine reported as `error`, if there is one."""
    cause: BaseException | None = error
    while cause is not None:  # Keras replaces an exception at each layer that it passes.
        notes = getattr(cause, "__notes__", ())
        if isinstance(cause, Exception) and any(note.startswith(_NOTE) for note in notes):
            return cause
        cause = cause.__context__
    numbers = {int(number) for number in _MARKER.findall(str(error))}
    for number, original in list(_recent):
        if number in numbers:
            _recent.clear()  # Tracebacks hold arrays.
            return original
    return None
