"""A bounded cache whose keys may hold a compiler's symbolic sizes, which can have no hash."""

from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class Cache(dict[Hashable, Value]):
    """A dict that empties itself when it is full, and ignores keys that have no hash."""

    def __init__(self, most_kept: int = 1024) -> None:
        self.most_kept = most_kept

    def find(self, key: Hashable) -> Value | None:
        try:
            return self.get(key)
        except TypeError:
            return None

    def keep(self, key: Hashable, value: Value) -> Value:
        """Returns the value that is now kept, which another thread may have put there first."""
        if len(self) >= self.most_kept:
            self.clear()
        try:
            return self.setdefault(key, value)
        except TypeError:
            return value

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Cache, (self.most_kept,)  # A copy in another process starts empty.
