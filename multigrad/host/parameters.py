"""Finds the inputs of a function that was not written as an op: a ufunc, or one with `*args` or settings."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
from multigrad.core.declaration import BACKWARD, JVP


class Unnamed(NamedTuple):
    """The inputs that a rule may also ask for together, as a tuple, under `name`."""

    name: str
    inputs: tuple[str, ...]


def named_parameters(
    function: Callable[..., Any], count: int
) -> tuple[inspect.Signature, Unnamed | None]:
    """Returns the function's parameters, with a name for each of the op's `count` inputs.

    `*args` becomes `args_0`, `args_1` and so on.
    """
    if isinstance(function, np.ufunc):
        names = ["x"] if function.nin == 1 else [f"x{index + 1}" for index in range(function.nin)]
        return inspect.Signature(list(map(_positional, names))), Unnamed("args", tuple(names))
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Compiled code may have none.
        parameters = [Parameter("args", Parameter.VAR_POSITIONAL)]
    # What has a default and is not in the op's signature is never passed.
    parameters = [
        each
        for place, each in enumerate(parameters)
        if each.kind is not each.VAR_KEYWORD
        and (place < count or each.default is each.empty or each.kind is each.KEYWORD_ONLY)
    ]
    for place, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            names = [f"{parameter.name}_{index}" for index in range(count - place)]
            leading = [each.replace(default=each.empty) for each in parameters[:place]]
            spelled = [*leading, *map(_positional, names), *parameters[place + 1 :]]
            return inspect.Signature(spelled), Unnamed(parameter.name, tuple(names))
    return inspect.Signature(parameters), None


def _positional(name: str) -> Parameter:
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD)


class RuleOverArgs:
    """Adapts a rule that asks for the unnamed inputs together, as `args` or `*args`.

    Such a rule serves any number of inputs, so it uses a tuple of derivatives even for a single one.
    """

    def __init__(self, function: Callable[..., Any], name: str, kind: str, count: int) -> None:
        self.function, self.name = function, name
        self.wraps_tangent, self.unwraps_gradient = (
            count == 1 and kind == k for k in (JVP, BACKWARD)
        )
        parameters = list(inspect.signature(function).parameters.values())
        starred = [
            place for place, each in enumerate(parameters) if each.kind is each.VAR_POSITIONAL
        ]
        # The parameters between the first and `*args`, which must then be passed by position.
        self.leading = [each.name for each in parameters[1 : starred[0]]] if starred else None
        if starred:
            parameters[starred[0]] = _positional(name)
        self.__signature__ = inspect.Signature(parameters)

    def __call__(self, seed: Any, /, **known: Any) -> Any:
        args = (
            [] if self.leading is None else [*map(known.pop, self.leading), *known.pop(self.name)]
        )
        result = self.function((seed,) if self.wraps_tangent else seed, *args, **known)
        if self.unwraps_gradient and isinstance(result, tuple | list) and len(result) == 1:
            return result[0]
        return result


def asks_for_all(rule: Callable[..., Any], unnamed: Unnamed) -> bool:
    parameters = inspect.signature(rule).parameters.values()
    return any(each.name == unnamed.name or each.kind is each.VAR_POSITIONAL for each in parameters)
