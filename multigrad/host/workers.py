"""Runs the user's calls: in this thread or on an executor, on copies, and again if they fail."""

import importlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

import numpy as np
from multigrad.core.declaration import Saved
from multigrad.core.op import Op, declaration_of

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0  # Seconds.


class Workers:
    """Shared by all calls of one op, so that `workers` bounds how many run at once."""

    def __init__(self, workers: int | futures.Executor, retries: int, label: str) -> None:
        if not isinstance(workers, futures.Executor) and not _is_count(workers, least=1):
            raise ValueError(
                f"{label} has `workers={workers!r}`. Pass a positive number of threads or a "
                "`concurrent.futures.Executor`."
            )
        if not _is_count(retries, least=0):
            raise ValueError(f"{label} has `retries={retries!r}`. Pass a non-negative integer.")
        self._retries = retries
        self._lock = threading.RLock()  # An engine may run two of a step's callbacks at once.
        self._executor: futures.Executor | None = None
        if isinstance(workers, futures.Executor):
            self._executor = workers
        elif workers > 1:
            self._executor = futures.ThreadPoolExecutor(workers, thread_name_prefix="multigrad")

    def run(self, function: Callable[..., Any], calls: Sequence[Arguments]) -> list[Any]:
        task = _Task(function)
        if self._executor is None:
            with self._lock:
                return [self._run_here(task, call) for call in calls]
        results: dict[int, Any] = {}
        for attempt in range(self._retries + 1):
            waiting = {index: call for index, call in enumerate(calls) if index not in results}
            if waiting and attempt:
                _pause(attempt)
            results |= _run_round(self._executor, task, waiting, attempt == self._retries)
        return [results[index] for index in range(len(calls))]

    def _run_here(self, task: "_Task", call: Arguments) -> Any:
        for attempt in range(1, self._retries + 1):
            try:
                return task(*call)
            except Exception:
                _pause(attempt)
        return task(*call)


def _run_round(
    executor: futures.Executor, task: "_Task", calls: Mapping[int, Arguments], last: bool
) -> dict[int, Any]:
    """Returns the results of the calls that worked. In the last round, a failure is raised."""
    jobs = {}
    try:
        for index, call in calls.items():
            jobs[index] = executor.submit(task, *call)
        until = futures.FIRST_EXCEPTION if last else futures.ALL_COMPLETED
        futures.wait(jobs.values(), return_when=until)
    finally:  # After a failure or Ctrl-C, nothing more may start.
        started = {index: job for index, job in jobs.items() if not job.cancel()}
    futures.wait(started.values())
    return {index: job.result() for index, job in started.items() if last or not job.exception()}


def _pause(attempt: int) -> None:
    time.sleep(min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE))


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


class _Task:
    """Calls a function on its own copies of the arrays, and copies what it returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = self.function(*_copied(args), **_copied(kwargs))
        if isinstance(result, Saved):
            return Saved(_copied(result.output), _copied(result.values))
        return _copied(result)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle finds a function by its name, which a decorator has given to the op.
        place = getattr(self.function, "__module__", ""), getattr(self.function, "__qualname__", "")
        found = _look_up(*place) if all(place) else None
        if isinstance(found, Op) and declaration_of(found).function is self.function:
            return _task_of_op, place
        return _Task, (self.function,)


def _look_up(module: str, qualname: str) -> Any:
    found: Any = importlib.import_module(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def _task_of_op(module: str, qualname: str) -> _Task:
    return _Task(declaration_of(_look_up(module, qualname)).function)


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)([_copied(item) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value
