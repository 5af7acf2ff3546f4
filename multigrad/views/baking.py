"""Turns a view back into a plain model."""

import inspect
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
from multigrad.base.stateless_trainer import sync_variables
from multigrad.variables.scope import Scope
from multigrad.views.addresses import by_address
from multigrad.views.changes import Change, rewritten_weights
from multigrad.views.parts import objects_in


def baked(model: keras.Layer, changes: Sequence[Change], weights_only: bool) -> keras.Layer:
    others = [each for each in changes if each.kind != "weights"]
    if others and not weights_only:
        raise ValueError(
            f"A plain model can't hold this view's `{others[0].kind}`, such as {others[0].key}, and would "
            "compute something else. Save the view itself, or pass `weights_only=True`."
        )
    sync_variables()
    values = Scope().run(rewritten_weights, changes)
    copy = _copy_of(model)
    olds = by_address(model)
    for address, new in by_address(copy).items():
        if (old := olds.get(address)) is None:
            continue
        if isinstance(old, keras.Variable):  # A file holds a LoRA layer's weights merged.
            new.assign(keras.ops.copy(values[id(old)][1] if id(old) in values else old.value))
        new.trainable = old.trainable  # A subclass's constructor doesn't restore that.
    return copy


def _copy_of(model: keras.Layer) -> keras.Layer:
    """Copies a model through a file, which unlike a config holds vocabularies too.

    Safe mode is off, since the file holds only this process's own code.
    """
    objects = {name: _Strict.around(each) for name, each in objects_in(model).items()}
    with tempfile.TemporaryDirectory() as folder:
        try:
            keras.saving.save_model(model, file := Path(folder, "model.keras"))
            return keras.saving.load_model(file, objects, compile=False, safe_mode=False)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise TypeError(
                f"`bake` copies {model.name!r} by saving and loading it, which Keras can't do. Give each "
                "custom layer a `get_config` that holds the arguments of its constructor."
            ) from error


class _Strict(NamedTuple):
    """Loads a class whose constructor takes no `**kwargs`. Keras would pass it `trainable` and `dtype`."""

    cls: Any

    @classmethod
    def around(cls, found: Any) -> Any:
        if not (inspect.isclass(found) and issubclass(found, keras.Layer)):
            return found
        is_plain = inspect.getattr_static(found, "from_config").__module__.startswith("keras.")
        return (
            cls(found) if is_plain and not inspect.getfullargspec(found.__init__).varkw else found
        )

    def from_config(self, config: dict[str, Any]) -> keras.Layer:
        taken = inspect.getfullargspec(self.cls.__init__)
        unwanted = {"dtype", "name", "trainable"} - {*taken.args, *taken.kwonlyargs}
        return self.cls(**{key: value for key, value in config.items() if key not in unwanted})
