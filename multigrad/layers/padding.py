"""Keeps masked time steps out of a loop's state, outputs, variables and gradient.

All rows of a batch run together, so a masked row runs too. Dropping its results is not enough: if its slope
is infinite, as a norm's is at zero, the weights' gradient is NaN. So it runs on a copy of a real step.
"""

from collections.abc import Sequence

from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor, Tensors
from multigrad.engine.tensors import dtype_of, is_differentiable
from multigrad.transforms.loops import Step
from multigrad.variables.scope import Scope, current_value


def skipping_padding(
    step: Step, state: Tensors, xs: Tensors, is_on: Tensor, replaced: Sequence[bool]
) -> tuple[Step, list[Tensor]]:
    """Returns a step and its inputs, for a loop that leaves out the steps that are off.

    Args:
        state: The first state, with a row for each sequence.
        xs: The inputs, which like `is_on` begin with the axes (time, row).
        replaced: For each input, whether its padding is to be replaced.
    """
    stand_ins, inputs = None, list(xs)
    if not plugin().frozen_file():  # Such a file has no gradient.
        stand_ins, inputs = _with_stand_ins(state, xs, is_on, replaced)

    def skipping(old: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (*slices, is_on), scope = slices, Scope(is_differentiated=True)
        given = old if stand_ins is None else list(map(by_row, [is_on] * len(old), old, stand_ins))
        new, ys = scope.run(step, given, slices)
        # A time step of pure padding moves no seed and no statistic.
        writes = scope.written.values()
        scope.pass_on([ops.where(ops.any(is_on), x, current_value(each)) for each, x in writes])
        scope.pass_on_losses(scope.added_losses())
        new = [by_row(is_on, x, kept) for x, kept in zip(new, old, strict=True)]
        return new, [by_row(is_on, y, ops.zeros_like(y)) for y in ys]

    return skipping, [*inputs, is_on]


def _with_stand_ins(
    state: Tensors, xs: Tensors, is_on: Tensor, replaced: Sequence[bool]
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the state before the first real step, and the inputs with that step's in place of padding."""
    # No row has moved before the first real step, so that one is known in advance.
    place = ops.argmax(ops.cast(ops.reshape(is_on, (-1,)), "int32"))
    rows, is_any_on = ops.cast(ops.shape(is_on)[1], dtype_of(place)), ops.any(is_on)
    time, row = ops.floor_divide(place, rows), ops.mod(place, rows)

    def stand_in(x: Tensor) -> Tensor:
        real = ops.stop_gradient(ops.take(x, row, axis=0))
        if dtype_of(x) == "bool":
            return ops.logical_or(real, ops.logical_not(is_any_on))
        # With no real step at all, a half suits a norm, a logarithm and a probability.
        is_float = is_differentiable(dtype_of(x))
        return ops.where(is_any_on, real, ops.full_like(real, 0.5)) if is_float else real

    return list(map(stand_in, state)), [
        by_row(is_on, x, stand_in(ops.take(x, time, axis=0))) if flag else x
        for x, flag in zip(xs, replaced, strict=True)
    ]


def by_row(flags: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """Selects `x` where the flags are true, and `other` elsewhere. The flags cover the first axes."""
    return ops.where(flags[(..., *[None] * (len(x.shape) - len(flags.shape)))], x, other)
