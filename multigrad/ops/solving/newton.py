"""Newton's method, for a root or a minimum. On a linear equation, it is iterative refinement.

A Newton step is an estimate of the error. The method ends once that is small, or is only rounding.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of
from multigrad.ops.common import largest
from multigrad.ops.solving.equation import Equation
from multigrad.ops.solving.failures import Failure, failure_if, first_of
from multigrad.ops.solving.krylov import Solved
from multigrad.ops.solving.line_search import lower_objective, lower_residual
from multigrad.ops.solving.matrix import Jacobian
from multigrad.ops.solving.vectors import epsilon_of, is_finite, norm, or_one

_SHRINKING = 0.75  # Steps that fall by less are taken to have stalled.


class _Past(NamedTuple):
    """What Newton's method keeps from one iteration to the next.

    Attributes:
        step: The last step, at its full length.
        residual: What that step was to remove.
        peak: The largest size that each entry of z has had.
        was_near: Whether that step was within the allowed error.
        had_own_rows: Whether the rows have been independent so far.
    """

    step: Tensor
    residual: Tensor
    peak: Tensor
    was_near: Tensor
    had_own_rows: Tensor


def newton(equation: Equation, start: Tensor, inputs: Any) -> tuple[Tensor, Tensor]:
    """Newton's method. Each step is shortened until it lowers the objective, or if none, the residual."""

    def advance(budget: Tensor, z: Tensor, *remembered: Tensor) -> Any:
        past = _Past(*remembered)
        jacobian = equation.jacobian(
            z, inputs, is_definite=equation.objective is not None, had_own_rows=past.had_own_rows
        )
        residual, share = jacobian.value, _share_to_leave(equation, z, jacobian.value, past)
        solved = jacobian.solve(-residual, share, budget)
        if equation.on_limit == "last":  # A singular row stays where it is, and the others go on.
            solved = solved._replace(
                x=ops.where(ops.isfinite(solved.x), solved.x, zeros),
                failure=solved.failure * ops.cast(solved.failure > int(Failure.SINGULAR), "int32"),
            )
        is_done, is_near, is_degenerate = _is_final(equation, jacobian, z, solved, share, past)
        failure = solved.failure
        if equation.objective is None:
            move, is_stuck, trials = lower_residual(equation, inputs, z, solved.x, jacobian)
        else:
            bends_down = ops.equal(failure, int(Failure.NO_MINIMUM))
            step = ops.where(bends_down, _downhill(z, solved), solved.x)
            move, is_stuck, trials = lower_objective(equation, inputs, z, step, residual, is_near)
            # Steps grow on the way off a saddle. Ones that die down are on the way to it.
            dies = largest(step) <= ops.minimum(
                largest(past.step), equation.tolerance * largest(past.peak)
            )
            failure = failure * ops.cast(is_stuck | dies | ~bends_down, "int32")
        failure = first_of(
            failure_if(~is_finite(residual), Failure.NOT_FINITE),
            failure,
            failure_if(is_stuck & ~is_done, Failure.STUCK),
            failure_if(is_degenerate, Failure.SINGULAR),
        )
        z = ops.where(ops.equal(failure, 0), z + move, z)
        past = _Past(
            solved.x, residual, ops.maximum(past.peak, ops.abs(z)), is_near, jacobian.has_own_rows
        )
        return solved.iterations + trials, failure, is_done, z, *past

    zeros, no = ops.zeros_like(start), ops.zeros((), "bool")
    return _repeat(equation, advance, start, *_Past(zeros, zeros, ops.abs(start), no, ~no))


def _share_to_leave(equation: Equation, z: Tensor, residual: Tensor, past: _Past) -> Tensor:
    """The forcing term: how inexact a step may be, far from the solution (Eisenstat and Walker, 1996)."""
    fall = norm(residual) / or_one(norm(past.residual))
    needed = equation.precision(z) * largest(z) / or_one(fall * largest(past.step))
    share = ops.where(past.was_near, needed, ops.maximum(fall * fall, needed))
    return ops.clip(share, epsilon_of(z) ** 0.5, 0.1)


def _is_final(
    equation: Equation, jacobian: Jacobian, z: Tensor, solved: Solved, share: Tensor, past: _Past
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns three flags: this step is the last, it is within the allowed error, and J tends to 0."""
    step, size, aim = solved.x, largest(solved.x), equation.precision(z) * largest(z)
    is_settled, is_stalled, is_near = _progress(equation, z + step, step, past.step, past.peak)
    is_sharp = (solved.iterations <= 0) | (share * size <= aim)
    # Steps that shrink fast tell how small the next would be.
    is_small = ops.all(ops.abs(step) <= equation.tolerance**0.5 * ops.abs(z))
    is_last = is_sharp & is_small & (size <= aim * (largest(past.step) / or_one(size)))

    # Steps that shrink slowly are rounding if the slope is steady. Otherwise they close in on a multiple
    # root, or on a place where the residual turns back short of zero.
    top, total = jacobian.largest_in_system, jacobian.sum_in_system
    is_slow = top(step) > top(past.step) / 4

    def slope_changes() -> Tensor:
        unit = or_one(top(past.residual))
        residual = past.residual / unit
        before, now = total(residual * residual), -total(jacobian.pull(residual) * past.step) / unit
        return ops.any(is_slow & (ops.abs(now - before) > 0.4 * before))

    is_in_doubt = is_near & past.was_near & ops.any(is_slow)
    is_bending = ops.cond(is_in_doubt, slope_changes, lambda: is_in_doubt)
    is_rounding = is_stalled & is_in_doubt & ~is_bending
    is_solved = ops.equal(solved.failure, 0)
    is_done = is_solved & ((is_settled & (is_sharp | past.was_near)) | is_last | is_rounding)
    return is_done, is_near & is_solved, is_done & is_bending


def _downhill(z: Tensor, solved: Solved) -> Tensor:
    """Rescales a step of negative curvature to the size of z.

    An iterative solve gives only a direction there, and a factorization may overshoot.
    """
    stretch = ops.maximum(largest(z), 1) / or_one(largest(solved.x))
    return solved.x * ops.where(solved.iterations > 0, stretch, ops.minimum(stretch, 1))


def refine(equation: Equation, jacobian: Jacobian, b: Tensor) -> tuple[Tensor, Tensor]:
    """Solves `jacobian`·x = b by iterative refinement: solving again for the residual while that matters."""
    precision = equation.precision(b)

    def advance(budget: Tensor, x: Tensor, *remembered: Tensor) -> Any:
        last_step, left, share, last_gain = remembered
        step, failure, iterations, gain = jacobian.solve(left, share, budget)
        x, gain = x + step, ops.maximum(gain, last_gain)
        left, top = b - jacobian.times(x), largest(x)
        error = gain * largest(left)
        own_scales = ops.abs(b) + ops.maximum(ops.abs(x), precision**2 * top) / or_one(gain)
        is_exact = (error <= 10 * precision * top) & ops.all(
            ops.abs(left) <= precision**0.5 * own_scales
        )
        is_settled, is_stalled, is_near = _progress(equation, x, step, last_step, top)
        is_lost = ~is_near & (largest(step) > _SHRINKING * largest(last_step))
        failure = first_of(
            failure,
            failure_if(~is_finite(left), Failure.NOT_FINITE),
            failure_if(is_lost, Failure.SINGULAR),
        )
        is_done = is_exact | is_settled | (is_stalled & is_near)
        share = ops.clip(precision * top / or_one(error), precision, 0.01)
        return iterations, failure, is_done, x, step, left, share, gain

    zero = ops.zeros((), dtype_of(b))
    first = ops.zeros_like(b), ops.full_like(b, math.inf), b, zero + precision, zero
    return _repeat(equation, advance, *first)


def _repeat(
    equation: Equation, advance: Callable[..., Any], *state: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs `advance` until it is done or fails. Trial steps and linear iterations share one limit."""
    limit = equation.max_iterations

    def goes_on(count: Tensor, failure: Tensor, is_done: Tensor, *_: Tensor) -> Tensor:
        return (count < limit) & ops.equal(failure, 0) & ~is_done

    def counted(count: Tensor, _: Tensor, __: Tensor, *state: Tensor) -> Any:
        iterations, *rest = advance(limit - count, *state)
        return count + ops.maximum(iterations, 1), *rest

    zero = ops.zeros((), "int32")
    _, failure, is_done, z, *_ = ops.while_loop(goes_on, counted, (zero, zero, zero > 0, *state))
    return z, first_of(failure, failure_if(~is_done, Failure.UNFINISHED))


def _progress(
    equation: Equation, z: Tensor, step: Tensor, last_step: Tensor, peak: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns three flags: the step to z is small enough to end on, has stalled, and could be rounding.

    A small entry must have settled at its own scale too, unless it tends to zero.
    """
    tolerance, top = equation.tolerance, largest(z)
    bounds = ops.minimum(tolerance * top, tolerance**0.5 * ops.abs(z))
    bounds = or_one(ops.maximum(bounds, tolerance * min(tolerance, 1e-6) * peak))
    excess = largest(step / bounds)
    is_stalled = excess > _SHRINKING * largest(last_step / bounds)
    return excess <= 1, is_stalled, largest(step) <= equation.allowed_error(top)
