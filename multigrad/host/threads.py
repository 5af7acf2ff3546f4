"""The threads of host ops: a pool that needs no shutdown, and the record of who waits for whom."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

_LINGER = 0.05  # Seconds. Beside a longer pause, starting a thread costs nothing.


class Threads(futures.Executor):
    """At most `count` threads, each of which ends when it has had nothing to do for a moment.

    The standard pool keeps its threads until it is collected, and the registry or an engine's cache
    may hold an op for good.
    """

    def __init__(self, count: int) -> None:
        self._count, self._alive, self._idle = count, 0, 0
        self._jobs: collections.deque[tuple[futures.Future[Any], Callable[[], Any]]]
        self._jobs = collections.deque()
        self._has_jobs = threading.Condition()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        outcome: futures.Future[Any] = futures.Future()
        with self._has_jobs:
            self._jobs.append((outcome, lambda: fn(*args, **kwargs)))
            self._has_jobs.notify()
            if len(self._jobs) > self._idle and self._alive < self._count:
                threading.Thread(target=self._work, name="multigrad", daemon=False).start()
                self._alive += 1
        return outcome

    def _work(self) -> None:
        while True:
            with self._has_jobs:
                self._idle += 1
                self._has_jobs.wait_for(lambda: self._jobs, _LINGER)
                self._idle -= 1
                if not self._jobs:
                    self._alive -= 1
                    return
                outcome, job = self._jobs.popleft()
            if outcome.set_running_or_notify_cancel():
                settle(outcome, job)


def settle(outcome: futures.Future[Any], job: Callable[[], Any]) -> None:
    """Gives `outcome` what the job returns or raises."""
    try:
        outcome.set_result(job())
    except BaseException as error:
        outcome.set_exception(error)


# Each running call of host code by other host code: the workers that it holds, and those that it wants.
_waits: dict[object, tuple[Sequence[object], object]] = {}


@contextlib.contextmanager
def waiting_for(wanted: object, held: Sequence[object]) -> Iterator[bool]:
    """Records that the `held` workers wait for the `wanted` ones, and yields whether that would deadlock.

    Each wait is recorded before the others are read, so the one that closes a circle sees it.
    """
    key = object()
    try:
        _waits[key] = held, wanted
        waits, reached = list(_waits.copy().values()), [wanted]
        for workers in reached:
            reached += {other for holders, other in waits if workers in holders} - {*reached}
        yield any(workers in held for workers in reached)
    finally:
        _waits.pop(key, None)
