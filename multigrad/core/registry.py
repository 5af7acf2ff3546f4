"""Maps op names to their newest declarations."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
from multigrad.base import saving
from multigrad.base.errors import RefusedValue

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


def find_saved(name: str, op_class: type[Any], traits: Mapping[str, Any]) -> Any:
    """The op that a saved name stands for: one from `custom_objects`, or else one from the registry."""
    if saving.is_key_for_unsaved(name) and name not in registry:
        return saving.supplied(name, "An op")
    qualname = name.removeprefix("__main__.")
    short = name.rpartition(".")[2]
    for key in (name, qualname, short):
        supplied: Any = keras.saving.get_registered_object(key)
        if not isinstance(supplied, op_class):
            continue
        own = supplied._declaration.name
        is_namesake = own != name and own.endswith(f".{short}") and "<" not in own
        if key != name and name in registry and is_namesake:
            raise ValueError(
                f"`custom_objects[{key!r}]` could mean the op {own!r} or the saved op {name!r}. "
                "Use the full name as the key."
            )
        return supplied
    if name in registry:
        return _require_traits(registry[name], name, traits)
    # A script's ops get a new module name when that script is imported.
    matches = [
        each
        for each in registry.values()
        if qualname != name and each._declaration.default_qualname == qualname
    ]
    if len(matches) == 1:
        return _require_traits(matches[0], name, traits)
    problem = (
        f"could be any of {', '.join(repr(each.registry_name) for each in matches)}. Choose with"
        if matches
        else "is not defined. Import the module that declares it before loading, or pass"
    )
    raise ValueError(f"The saved op {name!r} {problem} `custom_objects={{{name!r}: op}}`.")


def _require_traits(op: Any, name: str, saved: Mapping[str, Any]) -> Any:
    for trait, value in op._declaration.traits().items():
        if saved.get(trait, value) != value:
            raise RefusedValue.of(
                "version",
                f"The saved op {name!r} had the {trait} {saved[trait]!r}, but the op that now has that "
                f"name has {value!r}. Choose one with `custom_objects={{{name!r}: op}}`. Give each op "
                "over one function its own `name=`.",
            )
    return op
