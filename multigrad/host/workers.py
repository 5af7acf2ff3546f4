"""Runs the user's calls: in this thread or on an executor, on copies, and again if they fail."""

import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

import numpy as np
from multigrad.base.arguments import is_count
from multigrad.core.declaration import Saved
from multigrad.core.op import Op, declaration_of

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0  # Seconds.
_this_thread = threading.local()


class Workers:
    """Shared by all calls of one op, so that `workers` bounds how many run at once."""

    def __init__(self, workers: int | futures.Executor, retries: int, label: str) -> None:
        if not isinstance(workers, futures.Executor) and not is_count(workers):
            raise ValueError(
                f"{label} has `workers={workers!r}`. Pass a positive number of threads or a "
                "`concurrent.futures.Executor`."
            )
        if not is_count(retries, least=0):
            raise ValueError(f"{label} has `retries={retries!r}`. Pass a non-negative integer.")
        self._retries = retries
        self._lock = threading.RLock()  # An engine may run two of a step's callbacks at once.
        self._executor: futures.Executor | None = None
        if isinstance(workers, futures.Executor):
            self._executor = workers
        elif workers > 1:
            self._executor = futures.ThreadPoolExecutor(
                int(workers), thread_name_prefix="multigrad"
            )

    def run(self, function: Callable[..., Any], calls: Sequence[Arguments]) -> list[Any]:
        task = _Task(function, self._retries, self._executor)
        if self._executor is None:
            with self._lock:
                return [task(*call) for call in calls]
        if getattr(_this_thread, "executor", None) is self._executor:  # Waiting would deadlock.
            return [task(*call) for call in calls]
        jobs = []
        try:
            for call in calls:
                jobs.append(self._executor.submit(task, *call))
            done, _ = futures.wait(jobs, return_when=futures.FIRST_EXCEPTION)
        finally:  # After a failure or Ctrl-C, nothing more may start.
            task.abandoned.set()
            started = [job for job in jobs if not job.cancel()]
        futures.wait(started)
        for job in jobs:
            if job in done:
                job.result()  # Raises the first failure.
        return [job.result() for job in jobs]


class _Task:
    """Calls a function on its own copies of the arrays, and copies what it returns."""

    def __init__(
        self, function: Callable[..., Any], retries: int, executor: futures.Executor | None = None
    ) -> None:
        self.function, self.retries, self.executor = function, retries, executor
        self.abandoned = threading.Event()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.executor is not None:
            _this_thread.executor = self.executor
        for attempt in range(self.retries):
            try:
                return self._attempt(args, kwargs)
            except Exception:
                if self.abandoned.wait(min(_FIRST_PAUSE * 2 ** min(attempt, 20), _LONGEST_PAUSE)):
                    raise
        return self._attempt(args, kwargs)

    def _attempt(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = self.function(*_copied(args), **_copied(kwargs))
        if isinstance(result, Saved):
            return Saved(_copied(result.output, numeric=True), _copied(result.values))
        return _copied(result, numeric=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle finds a function by its name, which a decorator has given to the op.
        place = getattr(self.function, "__module__", ""), getattr(self.function, "__qualname__", "")
        found = _look_up(*place) if all(place) else None
        if isinstance(found, Op) and declaration_of(found).function is self.function:
            return _task_of_op, (*place, self.retries)
        return _Task, (self.function, self.retries)


def _look_up(module: str, qualname: str) -> Any:
    found: Any = importlib.import_module(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def _task_of_op(module: str, qualname: str, retries: int) -> _Task:
    return _Task(declaration_of(_look_up(module, qualname)).function, retries)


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
