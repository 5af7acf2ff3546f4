"""Refuses a host function that reads trainable weights, whose gradient would be lost.

`refuse_weights` goes by the names in the function's code, so it refuses before anything runs.
`without_trained_weights` catches a weight that is reached in another way, when it is read in training.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from multigrad.base.bytecode import names_in
from multigrad.base.errors import RefusedValue
from multigrad.engine.host_calls import callers
from multigrad.engine.rule import Tensor
from multigrad.variables.scope import Scope


def refuse_weights(function: Callable[..., Any], label: str) -> None:
    for name, value in named_by(function):
        is_weight = isinstance(value, keras.Variable) and value.trainable
        if is_weight or (isinstance(value, keras.Layer) and value.trainable_weights):
            raise RefusedValue.of(
                "closure",
                f"{label} closes over the trainable {name!r}. Pass its weights in as inputs, or set "
                "`trainable = False` on it.",
            )


def without_trained_weights(label: str, function: Callable[..., Any], *args: Any) -> Any:
    """Calls host code, which may not read a weight that is being trained. It may train others."""
    trained = [caller.trained for caller in callers() if caller.trained]

    def refuse(variable: keras.Variable, value: Tensor) -> Tensor:
        if any(id(variable) in ids for ids in trained):
            raise RefusedValue.of(
                "closure",
                f"{label} reads the weight {variable.path!r}, which is being trained, so its "
                "gradient would be lost. Pass it in as an input.",
            )
        return value

    return Scope(writes="pass", on_read=refuse).run(function, *args) if trained else function(*args)


def named_by(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Yields the name and value of each global, closed-over value and bound argument of the function."""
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
        names = names_in(code)
        for name in sorted({path[0] for path in names.outer_reads} | names.outer_writes):
            if name in function.__globals__ and name not in code.co_freevars:
                yield name, function.__globals__[name]
