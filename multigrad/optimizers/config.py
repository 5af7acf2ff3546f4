"""Saves an optimizer's constructor arguments, with no `get_config` in the subclass."""

import inspect
from typing import Any, Self

import keras
from multigrad.core import saving

_GIVEN = "multigrad_arguments"
_STANDARD = frozenset(inspect.signature(keras.optimizers.SGD).parameters) - {"momentum", "nesterov"}


class SelfConfiguring(keras.optimizers.Optimizer):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        # In a closure, the arguments are hidden from Keras's tracking.
        object.__setattr__(optimizer, "_arguments", lambda: arguments)
        return optimizer

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({given})"

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for name, value in self._arguments().items():
            if name not in config:
                config[name] = saving.encode(
                    value, f"The argument {name!r} of {type(self).__name__}"
                )
        return saving.versioned({**config, _GIVEN: list(self._arguments())})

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
