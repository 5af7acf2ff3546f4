"""Runs the user's calls: in this thread or on an executor, on copies, and again if they fail."""

import os
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

import numpy as np
from multigrad.base.arguments import is_count
from multigrad.core.declaration import Saved
from multigrad.core.op import Op, declaration_of, op_in_place_of
from multigrad.engine.plugin import plugin
from multigrad.variables.watch import refusing_trained_weights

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
        self._workers, self._retries, self._label = workers, retries, label
        self._start(workers)

    def _start(self, workers: int | futures.Executor) -> None:
        self._lock = threading.RLock()  # An engine may run two of a step's callbacks at once.
        self._executor: futures.Executor | None = None
        if isinstance(workers, futures.Executor):
            self._executor = workers
        elif workers > 1:
            self._executor = futures.ThreadPoolExecutor(
                int(workers), thread_name_prefix="multigrad"
            )
        self._process = os.getpid()

    def run(self, function: Callable[..., Any], calls: Sequence[Arguments]) -> list[Any]:
        if self._process != os.getpid():  # A fork copies a pool, but none of its threads.
            self._start(1 if isinstance(self._workers, futures.Executor) else self._workers)
        task = _Task(function, self._retries, self._label, self._executor)
        with refusing_trained_weights(self._label), plugin().hosting():
            if self._executor is None:
                with self._lock:
                    return [task.run(*call) for call in calls]
            if getattr(_this_thread, "executor", None) is self._executor:  # Waiting would deadlock.
                return [task.run(*call) for call in calls]
            return self._run_on(self._executor, task, calls)

    def _run_on(
        self, executor: futures.Executor, task: "_Task", calls: Sequence[Arguments]
    ) -> list[Any]:
        """Raises at the first failure, without waiting for calls that are still running."""
        jobs = []
        # `futures.wait` would not wake for a job that a dying pool cancels, but its callback does.
        ended: queue.SimpleQueue[futures.Future[Any]] = queue.SimpleQueue()
        try:
            for call in calls:
                jobs.append(executor.submit(task, *call))
                jobs[-1].add_done_callback(ended.put)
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

    def __init__(
        self,
        function: Callable[..., Any],
        retries: int,
        label: str,
        executor: futures.Executor | None = None,
    ) -> None:
        self.function, self.retries, self.label, self.executor = function, retries, label, executor
        self.abandoned = threading.Event()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs on a worker."""
        _this_thread.executor = self.executor
        with refusing_trained_weights(self.label), plugin().hosting():
            return self.run(args, kwargs)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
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
        if (op := op_in_place_of(self.function)) is not None:
            return _task_of_op, (op, self.retries, self.label)
        return _Task, (self.function, self.retries, self.label)


def _task_of_op(op: Op[...], retries: int, label: str) -> _Task:
    return _Task(declaration_of(op).function, retries, label)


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
