"""Maps op names to their newest declarations."""

from collections.abc import Iterator, Mapping
from typing import Any

_ops: dict[str, Any] = {}


class Registry(Mapping[str, Any]):
    """A read-only mapping from each name to the op last declared under it."""

    def __getitem__(self, name: str) -> Any:
        if name not in _ops:
            raise KeyError(f"No op is named {name!r}. `list(multigrad.registry)` gives the names.")
        return _ops[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(_ops))

    def __len__(self) -> int:
        return len(_ops)

    def __repr__(self) -> str:
        return f"Registry({list(self)})"


registry = Registry()
"""A read-only mapping from each name to the op last declared under it."""


def register(op: Any) -> None:
    _ops[op.registry_name] = op
