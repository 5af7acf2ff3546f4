"""Checks made the first time that an op sees a kind of input."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from multigrad.base import nests
from multigrad.base.arguments import check_names
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import is_building
from multigrad.core.declaration import RULE_NAMES, Declaration
from multigrad.engine.rule import Rule, Tensor, Tensors
from multigrad.engine.tensors import Spec, is_tensor, require_complex_support
from multigrad.variables.scope import Scope

PLAIN = (bool, int, float, str)


def checking(rule: Rule, declaration: Declaration, on_pass: Callable[[], None]) -> Rule:
    """Wraps a rule to check that its forward is pure. Calls `on_pass` once later calls can skip that."""

    def forward(inputs: Tensors) -> list[Tensor]:
        results, scope = _run_pure(declaration, "forward", rule.forward, inputs)
        # A frozen variable may become trainable, and placeholders can't show a closure.
        if not scope.reads and not is_building():
            on_pass()
        return results

    return rule.but(forward=forward, first_call=True)


def checked_once(
    declaration: Declaration, kind: str, on_pass: Callable[[Callable[..., Any]], None]
) -> Callable[..., Any]:
    """Wraps the user's backward or jvp rule in a purity check.

    When a call passes, `on_pass` gets the unwrapped function, to use from then on.
    """
    function = declaration.rules[kind].function

    def checked(*args: Any, **kwargs: Any) -> Any:
        returned, _ = _run_pure(declaration, RULE_NAMES[kind], function, *args, **kwargs)
        on_pass(function)
        return returned

    return checked


def _run_pure(
    declaration: Declaration, part: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Scope]:
    """Runs a part of an op, and refuses writes to variables and reads that would lose a gradient.

    A backward may not even read a frozen variable: it runs after the model has returned, when the
    variable may have moved on or, in a compiled step, hold nothing.
    """
    scope, who = Scope(), f"The {part} of op {declaration.name!r}"
    if not declaration.watches_variables:
        return function(*args, **kwargs), scope
    result = scope.run(function, *args, **kwargs)
    if scope.written:
        variable, _ = next(iter(scope.written.values()))
        raise RefusedValue.of(
            "impure",
            f"{who} changes the variable {variable.path!r}, but it must be pure, as it may run "
            "more than once. Draw random numbers outside and pass them as an input, and keep "
            "state in a layer.",
        )
    if scope.would_lose_losses():
        raise RefusedValue.of(
            "impure", f"{who} adds a loss, but it must be pure. Call `add_loss` outside the op."
        )
    for variable in scope.reads.values():
        if variable.trainable or part != "forward":
            raise RefusedValue.of(
                "closure",
                f"{who} closes over the variable {variable.path!r}. Pass it in as an input.",
            )
    return result, scope


def check_complex(declaration: Declaration, specs: Sequence[Spec], paths: Sequence[str]) -> None:
    for spec, path in zip(specs, paths, strict=True):
        require_complex_support(spec.dtype, f"The value {path!r} of op {declaration.name!r}")


def check_rule_names(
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
    for kind, rule in declaration.rules.items():
        check_names(
            [name for name in rule.wanted if name.isidentifier()],
            [*given, *saved, "output", "needs"],
            f"The {RULE_NAMES[kind]} of op {declaration.name!r}",
            " To pass it a value from the forward, return `multigrad.save(output, name=value)`.",
        )


def check_options(label: str, options: Mapping[str, Any]) -> None:
    """Rejects tensors and weights in options, since options are static and get no gradient."""
    for name, value in options.items():
        for leaf in nests.flatten(value)[0]:
            if kind := _forbidden_kind(leaf):
                raise TypeError(
                    f"{label} got {kind} in the option {name!r}, but options are static and get "
                    "no gradient. Pass tensors and weights as inputs, before the `*`."
                )


def _forbidden_kind(value: Any) -> str | None:
    if isinstance(value, PLAIN):
        return None
    if isinstance(value, types.MethodType):
        value = value.__self__
    if isinstance(value, keras.Variable):
        return "a variable"
    if isinstance(value, keras.KerasTensor) or is_tensor(value):
        return "a tensor"
    if isinstance(value, keras.Layer) and value.weights:
        return "a layer with weights"
    if isinstance(value, functools.partial):
        held = nests.flatten([value.func, value.args, value.keywords])[0]
        return next(filter(None, map(_forbidden_kind, held)), None)
    return None
