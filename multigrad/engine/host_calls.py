"""Calls into Python from any engine, and carries exceptions back out.

A compiled step reports a failed callback as the engine's own error, with only the text. So the text
holds a marker by which the original exception can be found again.
"""

import collections
import contextlib
import itertools
import re
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from keras import ops
from multigrad.base.errors import Refusal, Unsupported
from multigrad.base.keras_internals import in_scope, is_building
from multigrad.base.mode import Mode, changed, mode
from multigrad.engine.float_env import ordinary_floats
from multigrad.engine.journal import once
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Caller, ResultSpec, Tensor, Tensors

Result = TypeVar("Result")
_MARKER = re.compile(r"\[multigrad failure (\d+)\]")
_CHECK_MARKER = re.compile(r"\[multigrad check (\d+)\]")
_checks: dict[int, str] = {}  # Their messages, by a number that is the same in each process.
_NOTE = "Raised on the host, in: "
_numbers = itertools.count(1)
_recent: collections.deque[tuple[int, BaseException]] = collections.deque(maxlen=8)
# Each with its thread. It is not in the mode, as an engine calls the host from threads of its own.
_waiting: dict[Caller, int] = {}
_PLAIN_CODE = Caller()
COMPILED_CALL = object()  # Stands among the mode's `workers` where their code runs a compiled call.


def call_host(
    label: str,
    function: Callable[..., Sequence[np.ndarray]],
    inputs: Tensors,
    results: Sequence[ResultSpec],
    has_effects: bool = False,
) -> list[Tensor]:
    """Returns `function(*arrays)` as tensors. The arrays may be views, and must not be changed.

    Calls that have effects each run once, and in order. A compiler may drop, merge or move the others.
    """
    if mode().losses is not None:  # It only matters how they grow with the rows.
        return [ops.ones(spec.shape, spec.dtype) for spec in results]
    if mode().is_probing:
        raise Unsupported.of("compile", f"{label} is never called on made-up values.")
    note_host_call()

    def run(arrays: Sequence[np.ndarray], compiled: bool) -> Sequence[np.ndarray]:
        note_host_call()
        try:
            try:
                if not compiled:
                    return plain.run(in_scope, None, function, *arrays)
                workers = mode().workers or plain.workers  # An engine's thread knows of none.
                with ordinary_floats(), changed(workers=workers and (*workers, COMPILED_CALL)):
                    return function(*arrays)
            except plugin().end_of_data as error:  # Keras would end the epoch without a word.
                raise RuntimeError(f"{label} raised {type(error).__name__}.") from error
        except BaseException as error:
            if compiled:
                raise _stand_in(label, error) from error
            error.add_note(f"{_NOTE}{label}.")
            raise

    # Host code starts outside all blocks, as it does on the thread that a compiled step calls from.
    plain = Mode(workers=mode().workers, has_effects=has_effects)
    call = plain._replace(notes=mode().notes).run  # The plugin alone keeps its notes.
    return list(once(label, lambda: call(plugin().host_call, label, run, inputs, results)))


def raise_if(failure: Tensor, messages: Sequence[str]) -> Tensor:
    """Raises an `ArithmeticError` with the first message if the int32 scalar is 1, and so on.

    Returns the scalar. The caller must use that, or a compiler drops the check, and must spoil its own
    result by it, since not all compiled code can raise.
    """
    if mode().is_probing or is_building() or plugin().frozen_file():
        return failure
    numbered = {zlib.crc32(message.encode()): message for message in messages}
    _checks.update(numbered)
    marked = [f"{message} [multigrad check {number}]" for number, message in numbered.items()]
    note_host_call()
    with raising_original_errors():
        return plugin().check(failure, marked)


def waiting_as(caller: Caller, function: Callable[..., Result], /, *args: Any) -> Result:
    """Calls the function, whose host calls then report to `caller`."""
    try:
        _waiting[caller] = threading.get_ident()
        return function(*args)
    finally:
        _waiting.pop(caller, None)


def callers() -> list[Caller]:
    """Returns the callers that wait for this code, outermost first. An engine's thread gets them all."""
    return own_callers() or list(_waiting.copy())


def own_callers() -> list[Caller]:
    """Returns the callers that are waiting on this thread."""
    here = threading.get_ident()
    return [caller for caller, thread in _waiting.copy().items() if thread == here]


def is_waiting(caller: Caller | None) -> bool:
    return caller in _waiting


def note_host_call() -> None:
    """Tells the running steps that they depend on code outside the engine, which may fail."""
    for caller in callers():
        caller.calls_host = True


def note_noisy_gradient(label: str) -> None:
    for caller in (*callers(), _PLAIN_CODE):
        caller.noisy_op = label


def take_noisy_op() -> str | None:
    """The label of an op that has given the innermost caller a random gradient since it last asked."""
    caller = [_PLAIN_CODE, *callers()][-1]
    label, caller.noisy_op = caller.noisy_op, None
    return label


def noisy_gradient_refusal(label: str, method: str) -> Refusal:
    return Unsupported.of(
        "solver",
        f"{label} has a random gradient, from SPSA, and {method} needs an exact one. Use SGD or Adam, or "
        "finite differences.",
    )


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
            # Tracebacks hold arrays. But another thread may be about to ask for its own.
            if len(own_callers()) == len(_waiting):
                _recent.clear()
            return original
    if (found := _CHECK_MARKER.search(str(error))) and int(found[1]) in _checks:
        return ArithmeticError(_checks[int(found[1])])
    cause: BaseException | None = error
    while cause is not None and cause is not before:  # Keras rewraps at each layer.
        if _has_note(cause):
            return cause
        cause = cause.__context__
    return error


def is_from_host(error: BaseException) -> bool:
    """Whether the error, or one that it wraps, came from an uncompiled host call. Don't retry such a call."""
    return _has_note(error) or (error.__context__ is not None and is_from_host(error.__context__))


def _has_note(error: BaseException) -> bool:
    return any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ()))
