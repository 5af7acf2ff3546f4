"""Blocks that change a setting of the whole process, and that threads may leave in any order."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

Setting = Callable[[], contextlib.AbstractContextManager[None]]


def shared_by_threads(setting: Setting) -> Setting:
    """Decorates a context manager. The first thread to come enters it, and the last to go leaves it.

    If each thread saved and restored the setting itself, one would restore what another had set.
    """
    lock, users, undo = threading.RLock(), set[object](), contextlib.ExitStack()

    @functools.wraps(setting)
    @contextlib.contextmanager
    def block() -> Iterator[None]:
        user = object()
        try:
            with lock:
                if not users:
                    undo.enter_context(setting())
                users.add(user)
            yield
        finally:
            with lock:
                users.discard(user)
                if not users:
                    undo.close()

    return block
