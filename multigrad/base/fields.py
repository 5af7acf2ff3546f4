"""A dict that can also be read by attribute."""

from typing import Any

from multigrad.base.keras_internals import register_as_nest


class _AnyDict(type):
    """Keras takes a dict of losses only if it is an instance of the outputs' type."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, dict)


class Fields(dict[str, Any], metaclass=_AnyDict):
    """Stands for a record that foreign code returned, so that `output.logits` is `output["logits"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The output has no {name!r}. It has {list(self)}.")
        return self[name]


register_as_nest(Fields)
