"""Shows one thread the calls of some attributes of other libraries, for the length of a block.

The attributes are replaced only while a block is open, so the rest of a program pays nothing.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

Handler = Callable[..., Any]
"""`handler(proceed, *args, **kwargs)` stands in for a call, and makes it by calling `proceed`."""

Place = tuple[Any, str] | tuple[Any, str, Callable[..., Any]]
"""A class or module, a name in it, and what the name should do if it doesn't exist there."""


class Interception:
    """A group of functions, methods or properties that are intercepted together."""

    def __init__(self, *places: Place) -> None:
        self._places = places
        self._this_thread = threading.local()
        self._lock = threading.Lock()
        self._open_blocks = 0
        self._replaced: list[tuple[Any, str, Any]] = []

    @contextlib.contextmanager
    def by(self, handler: Handler) -> Iterator[None]:
        """Sends this thread's calls through `handler`, and then through those of outer blocks."""
        outer = getattr(self._this_thread, "handlers", ())
        with self._lock:
            if not self._open_blocks:
                self._replaced = [self._replace(*place) for place in self._places]
            self._open_blocks += 1
        self._this_thread.handlers = (*outer, handler)
        try:
            yield
        finally:
            self._this_thread.handlers = outer
            with self._lock:
                self._open_blocks -= 1
                for owner, name, own in () if self._open_blocks else self._replaced:
                    delattr(owner, name) if own is None else setattr(owner, name, own)

    def _replace(self, owner: Any, name: str, *default: Any) -> tuple[Any, str, Any]:
        own, found = vars(owner).get(name), getattr(owner, name, *default)
        original: Any = found.fget if isinstance(found, property) else found

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            call = original
            for handler in getattr(self._this_thread, "handlers", ()):
                call = functools.partial(handler, call)
            return call(*args, **kwargs)

        setattr(owner, name, intercepted if original is found else property(intercepted))
        return owner, name, own
