"""Finds z = fn(z) by iterating, which needs no derivative."""

import math
from typing import Any

from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of
from multigrad.ops.common import largest
from multigrad.ops.solving.anderson import Apply, anderson
from multigrad.ops.solving.equation import Equation, file_without_solver
from multigrad.ops.solving.failures import Failure, failure_if, first_of
from multigrad.ops.solving.vectors import epsilon_of, generic_like, is_finite, or_one
from multigrad.transforms.gradients import vjp

_WINDOW = 8  # Iterations between two tests of convergence.
_HORIZON = 1e6  # The most iterations for which a drift is taken to go on.
_TELLING = 1e3  # A change by this factor shows whether a point attracts or repels.


def iterate(
    equation: Equation, apply: Apply, start: Tensor, is_accelerated: bool
) -> tuple[Tensor, Tensor]:
    """Iterates until each entry's estimated error is small for its size, or it only jitters with rounding."""
    tolerance, limit = equation.tolerance, equation.max_iterations
    is_budget = equation.on_limit == "last"

    def once(_: Any, carry: Any) -> Any:
        new = apply(carry[0])
        move = ops.abs(new - carry[0])
        return new, move, ops.maximum(carry[2], move)

    def run_window(count: Tensor, z: Tensor, peak: Tensor, record: Tensor, *rest: Tensor) -> Any:
        """`peak` is the largest size that each entry has had, and `record` its quietest window's move."""
        length = ops.minimum(limit - count, _WINDOW) if is_budget else _WINDOW
        new, move, widest = ops.fori_loop(0, length, once, (z, zeros, zeros))
        size = ops.abs(new)
        peak = ops.maximum(peak, size)
        # Moves that go one way add up to a geometric series, whose ratio the window shows.
        drifts = ops.abs(new - z) > _WINDOW / 2 * widest
        slowing = (1 - move / or_one(widest)) / (_WINDOW - 1)
        left = ops.where(drifts, move / ops.maximum(slowing, 1 / _HORIZON), move)
        # An entry that tends to zero is done once it is far below anything that rounding could resolve.
        is_unsettled = left > tolerance * ops.maximum(size, epsilon_of(z) ** 2 * peak)
        swings = largest(move) > tolerance * ops.maximum(largest(size), 1)
        # Among many entries that only jitter, a few always set a narrow record by chance.
        calms = widest < ops.where(move > tolerance**0.5 * size, record, record / 4)
        goes_on = (swings | ops.any(is_unsettled & (drifts | calms))) & is_finite(new)
        allowed = ops.maximum(tolerance**0.5 * peak, tolerance * ops.minimum(largest(size), 1))
        # Rounding blurs the ratio of small moves. Only what is sure to be left counts as a failure.
        blur = epsilon_of(z) * size / or_one(widest) / (_WINDOW - 1)
        is_far = ops.any(drifts & (move > allowed * (slowing + blur))) | (
            largest(move) > equation.allowed_error(largest(size))
        )
        # A change may take many iterations to come round, so a window at rest sets no record.
        record = ops.where(widest > 0, ops.minimum(record, widest), record)
        longest = ops.maximum(rest[0], largest(widest))
        return count + length, new, peak, record, longest, largest(move), is_far, goes_on

    count, z, peak = ops.zeros((), "int32"), start, ops.abs(start)
    if is_accelerated:  # Plain steps then finish whatever it leaves, which is usually nothing.
        count, z, peak = anderson(apply, start, equation.precision(start), limit)
    zeros = ops.zeros_like(start)
    end = limit if is_budget else ops.maximum(count + 1, limit)
    zero = ops.zeros((), dtype_of(start))
    _, z, _, _, longest, last, is_far, _ = ops.while_loop(
        lambda count, *rest: (count < end) & rest[-1],
        run_window,
        (count, z, peak, ops.full_like(z, math.inf), zero, zero, count < 0, count >= 0),
    )
    failure = first_of(
        failure_if(~is_finite(z), Failure.NOT_FINITE), failure_if(is_far, Failure.UNFINISHED)
    )
    if is_budget or file_without_solver():
        return z, failure
    # Plain moves that have died down show that the point attracts. A start beside it shows nothing.
    is_in_doubt = ops.equal(failure, 0)
    if not is_accelerated:
        is_in_doubt = is_in_doubt & (
            longest <= _TELLING * ops.maximum(last, epsilon_of(z) * largest(z))
        )
    repels = ops.cond(is_in_doubt, lambda: _repels(apply, z, is_in_doubt), lambda: is_in_doubt)
    return z, first_of(failure, failure_if(repels, Failure.REPELS))


def _repels(apply: Apply, z: Tensor, is_asked: Tensor) -> Tensor:
    """Whether the Jacobian's powers make a generic vector grow, once its first growth has passed.

    Under `vmap` both branches of a `cond` run, so `is_asked` skips the work for the other rows.
    """
    pull = vjp(apply, z)[1]

    def goes_on(count: Tensor, _: Tensor, total: Tensor, growth: Tensor) -> Tensor:
        is_open = is_asked & (total < _TELLING) & (total > 1 / _TELLING)
        return (count < 64) & is_open & ((count < 8) | (growth > 1))

    def run_window(count: Tensor, v: Tensor, total: Tensor, _: Tensor) -> Any:
        v = ops.fori_loop(0, _WINDOW, lambda _, v: pull(v)[0], v)
        growth = largest(v)
        # Unknowns in unlike units can make a contraction's first products large.
        counted = ops.where(count > 0, growth, ops.minimum(growth, 1))
        return count + 1, v / or_one(growth), total * counted, growth

    one = ops.ones((), dtype_of(z))
    total = ops.while_loop(
        goes_on, run_window, (ops.zeros((), "int32"), generic_like(z), one, one)
    )[2]
    return ~(total < _TELLING) & is_finite(pull(generic_like(z))[0])
