"""Names the inputs of a host function that doesn't: a ufunc, or one that takes `*args`."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np


class Unnamed(NamedTuple):
    """The inputs that a rule may also ask for together, as a tuple, under `name`."""

    name: str
    inputs: tuple[str, ...]


def named_parameters(
    function: Callable[..., Any], count: int
) -> tuple[inspect.Signature, Unnamed | None]:
    """`count` is the number of inputs in the op's signature. `*args` become `args_0`, `args_1`, …."""
    if isinstance(function, np.ufunc):
        names = ["x"] if function.nin == 1 else [f"x{index + 1}" for index in range(function.nin)]
        return inspect.Signature(list(map(_positional, names))), Unnamed("args", tuple(names))
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Compiled code may have none.
        parameters = [Parameter("args", Parameter.VAR_POSITIONAL)]
    for place, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            names = [f"{parameter.name}_{index}" for index in range(count - place)]
            leading = [each.replace(default=each.empty) for each in parameters[:place]]
            spelled = [*leading, *map(_positional, names), *parameters[place + 1 :]]
            return inspect.Signature(spelled), Unnamed(parameter.name, tuple(names))
    return inspect.Signature(parameters), None


def _positional(name: str) -> Parameter:
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD)


class Spreading:
    """Lets a rule take the unnamed inputs as `*args`, and return a tuple even for one input."""

    def __init__(self, function: Callable[..., Any], unnamed: Unnamed, unwraps: bool) -> None:
        self.function, self.name, self.unwraps = function, unnamed.name, unwraps
        parameters = list(inspect.signature(function).parameters.values())
        starred = [
            place for place, each in enumerate(parameters) if each.kind is each.VAR_POSITIONAL
        ]
        # The parameters between the first and `*args`, which must then be passed by position.
        self.leading = [each.name for each in parameters[1 : starred[0]]] if starred else None
        if starred:
            parameters[starred[0]] = _positional(unnamed.name)
        self.__signature__ = inspect.Signature(parameters)

    def __call__(self, seed: Any, /, **known: Any) -> Any:
        args = (
            [] if self.leading is None else [*map(known.pop, self.leading), *known.pop(self.name)]
        )
        result = self.function(seed, *args, **known)
        return (
            result[0] if self.unwraps and isinstance(result, tuple) and len(result) == 1 else result
        )
