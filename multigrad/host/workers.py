"""Runs the user's calls: in this thread or on an executor, on copies, and again if they fail."""

import functools
import numbers
import os
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
from multigrad.base.arguments import is_count
from multigrad.base.errors import Unsupported
from multigrad.base.mode import changed, mode
from multigrad.core.declaration import Saved
from multigrad.core.op import Op, declaration_of, op_in_place_of
from multigrad.engine.host_calls import COMPILED_CALL
from multigrad.host.closures import without_trained_weights
from multigrad.host.threads import Threads, settle, waiting_for

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0  # Seconds.


class _Patience(NamedTuple):
    retries: int
    timeout: float | None


class Workers:
    """Runs an op's calls. All calls of one op share it, so that `workers` bounds how many run at once."""

    def __init__(
        self, workers: int | futures.Executor, retries: int, timeout: float | None, label: str
    ) -> None:
        if not isinstance(workers, futures.Executor) and not is_count(workers):
            raise ValueError(
                f"{label} has `workers={workers!r}`. Pass a positive number of threads or a "
                "`concurrent.futures.Executor`."
            )
        if not is_count(retries, least=0):
            raise ValueError(f"{label} has `retries={retries!r}`. Pass a non-negative integer.")
        is_number = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool)
        if timeout is not None and not (is_number and 0 < timeout <= threading.TIMEOUT_MAX):
            raise ValueError(
                f"{label} has `timeout={timeout!r}`. Pass a positive number of seconds, or None."
            )
        self._workers, self._label = workers, label
        self._patience = _Patience(retries, timeout and float(timeout))
        self._start(workers)

    def _start(self, workers: int | futures.Executor) -> None:
        self._lock = threading.RLock()  # An engine may run two of a step's callbacks at once.
        self._executor: futures.Executor | None = None
        if isinstance(workers, futures.Executor):
            self._executor = workers
        elif workers > 1:
            self._executor = Threads(int(workers))
        self._process = os.getpid()

    def run(self, function: Callable[..., Any], calls: Sequence[Arguments]) -> list[Any]:
        if self._process != os.getpid():  # A fork copies a pool, but none of its threads.
            self._start(1 if isinstance(self._workers, futures.Executor) else self._workers)
        own, held = self._executor or self, mode().workers
        with changed(workers=(*held, own)):
            if not held:
                return without_trained_weights(self._label, self._take_turn, function, calls)
            with waiting_for(own, held) as would_deadlock:
                if would_deadlock and COMPILED_CALL in held:
                    raise Unsupported.of(
                        "compile",
                        f"{self._label} calls itself through compiled code, where the engine can wait "
                        "for ever. Call the inner op without compiling it.",
                    )
                run = self._run_here if would_deadlock else self._take_turn
                return without_trained_weights(self._label, run, function, calls)

    def _take_turn(self, function: Callable[..., Any], calls: Sequence[Arguments]) -> list[Any]:
        if self._executor is not None:
            return self._run_on(self._executor, _Task(function, self._patience, self._label), calls)
        with self._lock:
            return self._run_here(function, calls)

    def _run_here(self, function: Callable[..., Any], calls: Sequence[Arguments]) -> list[Any]:
        task = _Task(function, self._patience, self._label)
        return [task.run(*call) for call in calls]

    def _run_on(
        self, executor: futures.Executor, task: "_Task", calls: Sequence[Arguments]
    ) -> list[Any]:
        """Raises at the first failure, without waiting for calls that are still running."""
        jobs = []
        # `futures.wait` would not wake for a job that a dying pool cancels, but its callback does.
        ended: queue.SimpleQueue[futures.Future[Any]] = queue.SimpleQueue()

        def report(job: futures.Future[Any]) -> None:
            ended.put(job)  # First, so that the caller meets a failure before the jobs it stops.
            if job.cancelled() or job.exception() is not None:
                task.abandoned.set()

        try:
            for call in calls:
                jobs.append(executor.submit(task, *call))
                jobs[-1].add_done_callback(report)
            for _ in jobs:
                if (job := ended.get()).cancelled():
                    raise RuntimeError(f"{self._label} lost its `workers`: the pool was shut down.")
                job.result()
        finally:  # After a failure or Ctrl-C, nothing more may start.
            task.abandoned.set()
            for job in jobs:
                job.cancel()
        return [job.result() for job in jobs]


class _Task:
    """Calls a function on its own copies of the arrays, and copies what it returns."""

    def __init__(self, function: Callable[..., Any], patience: _Patience, label: str) -> None:
        self.function, self.patience, self.label = function, patience, label
        self.mode = mode()  # For the other threads that it runs on.
        self.abandoned = threading.Event()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs on a worker."""
        if self.abandoned.is_set():  # The caller may be too busy to have cancelled this yet.
            raise futures.CancelledError
        return self.mode.run(self.run, args, kwargs)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for attempt in range(self.patience.retries):
            try:
                return self._attempt(args, kwargs)
            except Exception:
                if self.abandoned.wait(min(_FIRST_PAUSE * 2 ** min(attempt, 20), _LONGEST_PAUSE)):
                    raise
        return self._attempt(args, kwargs)

    def _attempt(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.patience.timeout is None:
            return self._call(args, kwargs)
        outcome: futures.Future[Any] = futures.Future()
        # Copied now: after a timeout, the engine reuses the memory that these are views of.
        call = functools.partial(self.mode.run, self._call, _copied(args), _copied(kwargs))
        # A thread can't be killed. As a daemon of its own, it holds up no pool and not the program's exit.
        threading.Thread(target=settle, args=(outcome, call), daemon=True).start()
        if not futures.wait([outcome], self.patience.timeout).done:
            raise TimeoutError(
                f"{self.label} took more than its `timeout` of {self.patience.timeout} s."
            )
        return outcome.result()

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = self.function(*_copied(args), **_copied(kwargs))
        if isinstance(result, Saved):
            return Saved(_copied(result.output, numeric=True), _copied(result.values))
        return _copied(result, numeric=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle finds a function by its name, which a decorator has given to the op.
        if (op := op_in_place_of(self.function)) is not None:
            return _task_of_op, (op, self.patience, self.label)
        return _Task, (self.function, self.patience, self.label)


def _task_of_op(op: Op[...], patience: _Patience, label: str) -> _Task:
    return _Task(declaration_of(op).function, patience, label)


def _copied(value: Any, numeric: bool = False) -> Any:
    """Copies the arrays in a nest. Among `numeric` values, any other buffer counts as one."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, (list, tuple)) and (numeric or type(value) in (list, tuple)):
        items = [_copied(item, numeric) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item, numeric) for key, item in value.items()}
    if numeric and hasattr(value, "__len__") and not isinstance(value, (str, Mapping)):
        return np.asarray(value).copy()
    return value
