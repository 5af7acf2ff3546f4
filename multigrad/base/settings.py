"""Blocks that change a setting of the whole process, and that threads may leave in any order."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any


class SharedSetting:
    """Decorates a context manager. The first thread to come enters it, and the last to go leaves it.

    If each thread saved and restored the setting itself, one would restore what another had set.
    """

    def __init__(self, block: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._block, self._lock, self._users = block, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._open = self._block()
                self._open.__enter__()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._open.__exit__(None, None, None)
