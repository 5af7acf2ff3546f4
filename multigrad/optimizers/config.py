"""Saves an optimizer's constructor arguments, with no `get_config` in the subclass."""

import inspect
from typing import Any, Self

import keras
from multigrad.base import nests, saving
from multigrad.base.keras_internals import Untracked

_GIVEN = "multigrad_arguments"
_UNNAMED = "multigrad_unnamed_arguments"  # Those that went into `*args`.
_STANDARD = frozenset(inspect.signature(keras.optimizers.SGD).parameters) - {"momentum", "nesterov"}


class SelfConfiguring(keras.optimizers.Optimizer):
    """Base class that records an optimizer's constructor arguments, and makes its config from them."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        names = _positional_names(cls)
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        object.__setattr__(optimizer, "_arguments", Untracked(nests.copied(arguments)))
        unnamed = Untracked(nests.copied(list(args[len(names) :])))
        object.__setattr__(optimizer, "_unnamed_arguments", unnamed)
        return optimizer

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self._arguments.value.items())
        return f"{type(self).__name__}({given})"

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for name, value in self._arguments.value.items():
            if name not in config:
                config[name] = saving.encode(
                    value, f"The argument {name!r} of {type(self).__name__}"
                )
        if unnamed := self._unnamed_arguments.value:
            config[_UNNAMED] = saving.encode(unnamed, f"An argument of {type(self).__name__}")
        return saving.versioned({**config, _GIVEN: list(self._arguments.value)})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """Repeats the constructor call, since a subclass may fix some standard arguments itself."""
        config = saving.unversioned(config)
        unnamed = saving.decode(config.pop(_UNNAMED, []), f"An argument of {cls.__name__}")
        config.setdefault(_GIVEN, list(config))
        given = saving.entry(config, _GIVEN, list | tuple, cls.__name__)
        if isinstance(rate := config.get("learning_rate"), dict):
            config["learning_rate"] = keras.saving.deserialize_keras_object(rate, custom_objects)
        for name in set(given) - _STANDARD:
            if saving.is_encoded(config[name]):
                config[name] = saving.decode(
                    config[name], f"The argument {name!r} of {cls.__name__}"
                )
        later = {name: config.pop(name) for name in _STANDARD & set(config) if name not in given}
        named = [config.pop(name) for name in _positional_names(cls)] if unnamed else []
        optimizer = cls(*named, *unnamed, **config)
        for name, value in later.items():
            setattr(optimizer, name, value)
        return optimizer


def _positional_names(cls: Any) -> list[str]:
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
