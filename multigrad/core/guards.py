"""Checks made the first time that an op sees a kind of input."""

from collections.abc import Mapping, Sequence
from typing import Any

from multigrad.core.declaration import Declaration
from multigrad.core.gradients import Spec
from multigrad.core.naming import check_names
from multigrad.core.scopes import VariableLog


def refuse_variables(declaration: Declaration, log: VariableLog, part: str) -> None:
    """Refuses writes, and reads that would lose a gradient.

    A backward may not even read a frozen variable: it runs after the model has returned, when the
    variable may have moved on or, in a compiled step, hold nothing.
    """
    who = f"The {part} of op {declaration.name!r}"
    for variable, _ in log.writes.values():
        raise ValueError(
            f"{who} changes the variable {variable.path!r}, but it must be pure, as it may run "
            "more than once. Draw random numbers outside and pass them as an input, and keep "
            "state in a layer."
        )
    if log.losses:
        raise ValueError(f"{who} adds a loss, but it must be pure. Call `add_loss` outside the op.")
    for variable in log.reads.values():
        if variable.trainable or part == "backward":
            raise ValueError(
                f"{who} closes over the variable {variable.path!r}. Pass it in as an input."
            )


def refuse_complex(declaration: Declaration, specs: Sequence[Spec], paths: Sequence[str]) -> None:
    for spec, path in zip(specs, paths, strict=True):
        if spec.dtype.startswith("complex"):
            raise TypeError(
                f"{declaration.label} has the {spec.dtype} value {path!r}, and the engines disagree "
                "on whether complex gradients are conjugated. Use real and imaginary parts."
            )


def check_backward_names(
    declaration: Declaration,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    saved: Mapping[str, Any],
) -> None:
    given = {**dict(zip(declaration.inputs, arguments, strict=True)), **options}
    for name, value in saved.items():
        if name in given and value is not given[name]:
            raise ValueError(
                f"{declaration.label} saves a new value as {name!r}, which already names an input "
                "or option. Save it under another name."
            )
    check_names(
        [name for name in declaration.wanted if name.isidentifier()],
        [*given, *saved, "output", "needs"],
        f"The backward of op {declaration.name!r}",
        " To pass it a value from the forward, return `multigrad.save(output, name=value)`.",
    )
