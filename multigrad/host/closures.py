"""Refuses a host function that reads trainable weights, whose gradient would be lost.

This goes by the names in its code, so it refuses before anything runs. A weight that is reached
in another way is refused when it is read during training: see `variables/watch.py`.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import keras


def refuse_weights(function: Callable[..., Any], label: str) -> None:
    for name, value in named_by(function):
        is_weight = isinstance(value, keras.Variable) and value.trainable
        if is_weight or (isinstance(value, keras.Layer) and value.trainable_weights):
            raise ValueError(
                f"{label} closes over the trainable {name!r}. Pass its weights in as inputs, or set "
                "`trainable = False` on it."
            )


def named_by(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from (("argument", value) for value in function.args)
        yield from function.keywords.items()
        yield from named_by(function.func)
    elif inspect.ismethod(function):
        yield "self", function.__self__
        yield from named_by(function.__func__)
    elif inspect.isfunction(function):
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # Not assigned yet.
                yield name, cell.cell_contents
        for name in _global_names(code):
            yield name, function.__globals__.get(name)


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> frozenset[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    nested = [_global_names(each) for each in code.co_consts if inspect.iscode(each)]
    return frozenset(own).union(*nested)
