"""Saves an optimizer's constructor arguments, with no `get_config` in the subclass."""

import inspect
from typing import Any, Self

import keras
from multigrad.base import saving
from multigrad.base.keras_internals import Untracked

_GIVEN = "multigrad_arguments"
_STANDARD = frozenset(inspect.signature(keras.optimizers.SGD).parameters) - {"momentum", "nesterov"}


class SelfConfiguring(keras.optimizers.Optimizer):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        object.__setattr__(optimizer, "_arguments", Untracked(arguments))
        object.__setattr__(optimizer, "_has_unnamed_arguments", len(args) > len(names))
        return optimizer

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self._arguments.value.items())
        return f"{type(self).__name__}({given})"

    def get_config(self) -> dict[str, Any]:
        if self._has_unnamed_arguments:
            raise ValueError(
                f"{type(self).__name__} can't be saved, as it took an argument through `*args`. "
                "Pass it by keyword."
            )
        config = super().get_config()
        for name, value in self._arguments.value.items():
            if name not in config:
                config[name] = saving.encode(
                    value, f"The argument {name!r} of {type(self).__name__}"
                )
        return saving.versioned({**config, _GIVEN: list(self._arguments.value)})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """Repeats the constructor call, since a subclass may fix some standard arguments itself."""
        config = saving.unversioned(config)
        given = config.pop(_GIVEN, list(config))
        if isinstance(rate := config.get("learning_rate"), dict):
            config["learning_rate"] = keras.saving.deserialize_keras_object(rate, custom_objects)
        for name in set(given) - _STANDARD:
            if saving.is_encoded(config[name]):
                config[name] = saving.decode(
                    config[name], f"The argument {name!r} of {cls.__name__}"
                )
        later = {name: config.pop(name) for name in _STANDARD & set(config) if name not in given}
        optimizer = cls(**config)
        for name, value in later.items():
            setattr(optimizer, name, value)
        return optimizer
