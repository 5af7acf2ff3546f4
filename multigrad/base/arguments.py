"""Checks on users' arguments, and hints for the errors that follow.

This module defines the calling convention: after its fixed parameters, a function names what it needs.
"""

import inspect
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def wanted_names(
    function: Callable[..., Any], fixed: Sequence[str], who: str, known: Collection[str] = ()
) -> tuple[str, ...]:
    """Returns the parameters of `function` after the leading ones, which `fixed` describes.

    A leading one may have any name but the `known` ones, which would promise it another value.
    """
    parameters = list(inspect.signature(function).parameters.values())
    leading, rest = parameters[: len(fixed)], parameters[len(fixed) :]
    if len(leading) < len(fixed) or any(each.kind not in _BY_POSITION for each in leading):
        raise TypeError(f"{who} must start with the positional parameters ({', '.join(fixed)}).")
    for parameter, name in zip(leading, fixed, strict=True):
        if parameter.name in known and parameter.name != name:
            raise TypeError(
                f"{who} has {parameter.name!r} in the place that gets `{name}`. Put "
                f"`{', '.join(fixed)}` first, whether used or not."
            )
    for parameter in rest:
        if parameter.kind not in _BY_NAME:
            raise TypeError(
                f"{who} takes `{parameter}`, which can't be filled by name. "
                "List each value that it needs as an ordinary parameter."
            )
    return tuple(parameter.name for parameter in rest)


def check_names(wanted: Sequence[str], known: Collection[str], who: str, hint: str = "") -> None:
    for name in wanted:
        if name not in known:
            listed = ", ".join(dict.fromkeys(known))
            raise TypeError(f"{who} asks for {name!r}, but the known names are: {listed}.{hint}")


def is_count(value: Any, least: int = 1) -> bool:
    """Whether the value is a Python or NumPy integer, and at least `least`."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and value >= least


def add_hint(error: Exception, owner: str, hint: str) -> None:
    """Adds to an engine's own error where it came from, and what usually mends it.

    The message itself is extended, because Keras drops an exception's notes.
    """
    if not isinstance(error, (TypeError, ValueError, RuntimeError)) or not error.args:
        return
    message = error.args[0]
    if isinstance(message, str) and owner not in message and hint not in message:
        error.args = (f"{message}\nRaised in {owner}. {hint}", *error.args[1:])
