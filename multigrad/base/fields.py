"""A dict that can also be read by attribute."""

from typing import Any

from multigrad.base.keras_internals import register_as_nest


class Fields(dict[str, Any]):
    """Stands for a record that foreign code returned, so that `output.logits` is `output["logits"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The output has no {name!r}. It has {list(self)}.")
        return self[name]


def as_dicts(nest: Any) -> Any:
    """The nest with a plain dict for each `Fields`."""
    if type(nest) in (dict, Fields):
        return {key: as_dicts(value) for key, value in nest.items()}
    return type(nest)(map(as_dicts, nest)) if type(nest) in (list, tuple) else nest


register_as_nest(Fields)
