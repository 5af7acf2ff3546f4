"""Rules made from functions and from other rules, for the parts of a derivative that aren't the user's."""

from collections.abc import Sequence
from typing import NoReturn

from keras import ops
from multigrad.base import nests
from multigrad.base.errors import Unsupported
from multigrad.base.mode import changed, mode
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Forward, Gradients, Rule, Tensor, Tensors
from multigrad.engine.tensors import dtype_of, is_differentiable


def gradients_of(
    function: Forward, inputs: Tensors, cotangents: Gradients, needs: Sequence[bool]
) -> list[Tensor | None]:
    """A backward that runs `function` again, and lets the engine differentiate it."""
    varied = [index for index, needed in enumerate(needs) if needed]
    if not varied or all(dy is None for dy in cotangents):
        return [None] * len(needs)
    _, pull = plugin().vjp_once(
        lambda *primals: function(nests.replaced(inputs, varied, primals)),
        [inputs[i] for i in varied],
        lambda _: cotangents,
    )
    return nests.replaced([None] * len(needs), varied, pull(cotangents))


def first_order_only(name: str, message: str, function: Forward, inputs: Tensors) -> Tensors:
    """Returns `function(inputs)`, whose derivative raises `message`. For the backward of op `name`.

    An engine would otherwise drop a second derivative's term silently, or pay too much for it.
    """

    def refuse(*_: object) -> NoReturn:
        raise Unsupported.of("derivative", message)

    rule = Rule(name, f"Op {name!r}", function, refuse, lambda *_: [], refusal=message)
    return plugin().custom_vjp(rule, inputs)


def mapped(rule: Rule, is_mapped: Sequence[bool]) -> Rule:
    """The rule for many rows at once, for an engine whose own map would drop it.

    The inputs that `is_mapped` marks, and all results, have a new first axis.
    """

    def backward(
        residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        count, needed = len(needs), [index for index, flag in enumerate(needs) if flag]
        is_reached = [False] * count

        def for_one_row(row: Tensors) -> list[Tensor]:
            inputs, results = row[:count], row[count : len(residuals)]
            gradients = rule.backward(rule.residuals(inputs, results), row[len(residuals) :], needs)
            for index in needed:
                if gradients[index] is None:
                    gradients[index] = ops.zeros_like(inputs[index])
                else:
                    is_reached[index] = True
            return [gradients[index] for index in needed]

        if not needed or all(dy is None for dy in cotangents):
            return [None] * count
        has_rows = [*is_mapped, *[True] * (len(residuals) - count)]
        has_rows += [dy is not None for dy in cotangents]
        stacks = _map_some(for_one_row, [*residuals, *cotangents], has_rows)
        return [
            None if not reached else stack if has_own_rows else ops.sum(stack, axis=0)
            for stack, reached, has_own_rows in zip(
                nests.replaced([None] * count, needed, stacks), is_reached, is_mapped, strict=True
            )
        ]

    return rule.but(
        forward=lambda inputs: _map_some(rule.forward, inputs, is_mapped),
        residuals=lambda inputs, results: [*inputs, *results],
        backward=backward,
        first_call=False,  # The rule for one row makes its own checks.
    )


def _map_some(function: Forward, values: Tensors, is_mapped: Sequence[bool]) -> list[Tensor]:
    chosen = [index for index, flag in enumerate(is_mapped) if flag]
    return list(
        plugin().vmap(
            lambda *rows: function(nests.replaced(values, chosen, rows)),
            [values[index] for index in chosen],
        )
    )


def apply_to_each_row(rule: Rule, inputs: Tensors, is_linear: bool = False) -> Tensors:
    """Applies a rule whose backward, under `vmap`, runs once per row, as it would in a loop.

    An engine keeps a result that doesn't depend on the row as one shared value, and sums the rows'
    cotangents before the backward sees them. That is the same only if the backward is linear. So any
    other rule also gets the row's marker, on which all its results then depend.
    """

    def tied_to_row(inputs: Tensors) -> list[Tensor]:
        results = rule.forward(inputs[:-1])
        return [
            ops.where(inputs[-1], y, y) if is_differentiable(dtype_of(y)) else y for y in results
        ]

    if (marker := mode().row_marker) is None:
        return plugin().custom_vjp(rule, inputs)
    with changed(row_marker=None):
        if is_linear:
            return plugin().custom_vjp(rule, inputs)
        return plugin().custom_vjp(ignoring_last(rule, 1, tied_to_row), [*inputs, marker])


def ignoring_last(rule: Rule, count: int, forward: Forward) -> Rule:
    """The rule with `count` further inputs, which get no gradient, and a forward that takes them too."""

    def backward(
        residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        return [*rule.backward(residuals, cotangents, needs[:-count]), *[None] * count]

    return rule.but(
        forward=forward,
        residuals=lambda inputs, results: rule.residuals(inputs[:-count], results),
        backward=backward,
    )
