"""Newton's method, for a root or a minimum. On a linear equation, it is iterative refinement.

A Newton step is an estimate of the error. The method ends once that is small, or is only rounding.
"""

import math
from collections.abc import Callable
from typing import Any

from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of
from multigrad.ops.common import largest
from multigrad.ops.solving.equation import Equation
from multigrad.ops.solving.failures import Failure, failure_if, first_of
from multigrad.ops.solving.matrix import Jacobian
from multigrad.ops.solving.vectors import epsilon_of, is_finite, norm, or_one

_SHRINKING = 0.75  # Steps that fall by less are taken to have stalled.
_SUFFICIENT = 1e-4  # The share of the predicted decrease that a step must give (Armijo's rule).
_HALVINGS = 40


def newton(equation: Equation, start: Tensor, inputs: Any) -> tuple[Tensor, Tensor]:
    """Each step is shortened until it lowers the objective, or else the residual."""
    is_minimizing = equation.objective is not None

    def advance(budget: Tensor, z: Tensor, last_step: Tensor, last: Tensor, *rest: Tensor) -> Any:
        """`last` is the residual that the last step was to remove."""
        peak, was_near = rest
        jacobian = equation.jacobian(z, inputs, is_definite=is_minimizing)
        residual = jacobian.value
        # Far from the solution, an exact step is wasted (Eisenstat and Walker, 1996).
        unit = or_one(norm(last))
        fall = norm(residual) / unit
        aim = _precision(equation, z) * largest(z)
        needed = aim / or_one(fall * largest(last_step))
        share = ops.clip(
            ops.where(was_near, needed, ops.maximum(fall * fall, needed)), epsilon_of(z) ** 0.5, 0.1
        )
        step, failure, iterations, _ = jacobian.solve(-residual, share, budget)
        failure = first_of(failure_if(~is_finite(residual), Failure.NOT_FINITE), failure)
        is_solved = ops.equal(failure, 0)
        is_settled, is_stalled, is_near = _progress(equation, z + step, step, last_step, peak)
        # Steps also stall where the residual turns back short of zero. There the slope changes.
        is_rounding = ops.cond(
            is_stalled & is_near & was_near,
            lambda: ops.abs(ops.sum(jacobian.pull(last / unit) * last_step) / unit + 1) < 0.5,
            lambda: is_near & ~is_near,
        )
        is_sharp = (iterations <= 0) | (share * largest(step) <= aim)
        # Steps that shrink fast tell how small the next would be.
        is_last = is_sharp & ops.all(ops.abs(step) <= equation.tolerance**0.5 * ops.abs(z))
        is_last &= largest(step) <= aim * (largest(last_step) / or_one(largest(step)))
        is_done = is_solved & ((is_settled & (is_sharp | was_near)) | is_last | is_rounding)

        if is_minimizing:
            bends_down = ops.equal(failure, int(Failure.NO_MINIMUM))
            failure = failure * ops.cast(~bends_down, "int32")
            reach = ops.maximum(largest(z), 1) / or_one(largest(step))
            step = ops.where(bends_down, step * reach, step)
            length, is_stuck = _descend(equation, inputs, z, step, residual, is_solved & is_near)
        else:
            length, is_stuck = _approach(equation, inputs, z, step, jacobian)
        failure = first_of(failure, failure_if(is_stuck & ~is_done, Failure.STUCK))
        z = ops.where(ops.equal(failure, 0), z + length * step, z)
        return (
            iterations,
            failure,
            is_done,
            z,
            step,
            residual,
            ops.maximum(peak, largest(z)),
            is_near,
        )

    zeros, peak = ops.zeros_like(start), largest(start)
    return _repeat(equation, advance, start, zeros, zeros, peak, peak < 0)


def refine(equation: Equation, jacobian: Jacobian, b: Tensor) -> tuple[Tensor, Tensor]:
    """Solves `jacobian`·x = b, and then again for what is left, unless that can't matter."""
    precision = _precision(equation, b)

    def advance(budget: Tensor, x: Tensor, last_step: Tensor, left: Tensor, *rest: Tensor) -> Any:
        step, failure, iterations, gain = jacobian.solve(left, rest[0], budget)
        x, gain = x + step, ops.maximum(gain, rest[1])
        left, top = b - jacobian.times(x), largest(x)
        error = gain * largest(left)
        own_scales = ops.abs(b) + ops.maximum(ops.abs(x), precision**2 * top) / or_one(gain)
        is_exact = (error <= 10 * precision * top) & ops.all(
            ops.abs(left) <= precision**0.5 * own_scales
        )
        is_settled, is_stalled, is_near = _progress(equation, x, step, last_step, top)
        is_lost = ~is_near & (largest(step) > _SHRINKING * largest(last_step))
        failure = first_of(
            failure_if(~is_finite(left), Failure.NOT_FINITE),
            failure,
            failure_if(is_lost, Failure.SINGULAR),
        )
        is_done = is_exact | is_settled | (is_stalled & is_near)
        share = ops.clip(precision * top / or_one(error), precision, 0.01)
        return iterations, failure, is_done, x, step, left, share, gain

    zero = ops.zeros((), dtype_of(b))
    first = ops.zeros_like(b), ops.full_like(b, math.inf), b, zero + precision, zero
    return _repeat(equation, advance, *first)


def _precision(equation: Equation, z: Tensor) -> float:
    """What a linear solve aims for. With digits to spare, that uncovers errors that a residual hides."""
    return max(equation.tolerance ** (2 if dtype_of(z) == "float64" else 1), 4 * epsilon_of(z))


def _repeat(
    equation: Equation, advance: Callable[..., Any], *state: Tensor
) -> tuple[Tensor, Tensor]:
    """Steps, and the iterations of their linear solves, count toward one limit."""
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
    """Whether the step to z was small enough to end on, no smaller than the last, and within rounding's reach.

    A small entry must have settled at its own scale too, unless it tends to zero.
    """
    tolerance, top = equation.tolerance, largest(z)
    bounds = ops.minimum(tolerance * top, tolerance**0.5 * ops.abs(z))
    bounds = or_one(ops.maximum(bounds, tolerance * min(tolerance, 1e-6) * peak))
    excess = largest(step / bounds)
    is_stalled = excess > _SHRINKING * largest(last_step / bounds)
    return excess <= 1, is_stalled, largest(step) <= equation.allowed_error(top)


def _approach(
    equation: Equation, inputs: Any, z: Tensor, step: Tensor, jacobian: Jacobian
) -> tuple[Tensor, Tensor]:
    """A length for the step in each independent system, which lowers its residual."""

    def top(x: Tensor) -> Tensor:
        return jacobian.for_each_system(ops.max, ops.abs(x))

    def squares(residual: Tensor) -> Tensor:
        return jacobian.for_each_system(ops.sum, ops.square(residual / unit))

    unit = or_one(top(jacobian.value))
    before, is_near = squares(jacobian.value), top(step) <= equation.allowed_error(top(z))

    def is_good(length: Tensor) -> Tensor:
        after = squares(equation.residual(z + length * step, inputs))
        # Rounding may hide what a short step gains.
        return (after < (1 - _SUFFICIENT * length) * before) | (is_near & ops.isfinite(after))

    length = _backtrack(is_good, ops.ones_like(z))
    return length, ops.any(ops.equal(length, 0)) & ~ops.any((length > 0) & ~is_near)


def _descend(
    equation: Equation, inputs: Any, z: Tensor, step: Tensor, gradient: Tensor, is_near: Tensor
) -> tuple[Tensor, Tensor]:
    """A length for the step, which lowers the objective."""
    objective: Any = equation.objective
    before, slope = objective(z, inputs), ops.sum(gradient * step)
    rounding = 4 * epsilon_of(z) * ops.abs(before)

    def is_good(length: Tensor) -> Tensor:
        after = objective(z + length * step, inputs)
        is_lower = after < before + _SUFFICIENT * length * slope
        # Near a minimum the objective is flat to rounding, long before its gradient is.
        is_flat = (length > 0.5) & (-slope <= 4 * rounding) & (after <= before + rounding)
        return (is_lower | is_flat | is_near) & ops.isfinite(after)

    length = _backtrack(is_good, ops.ones((), dtype_of(z)))
    return length, ops.equal(length, 0)


def _backtrack(is_good: Callable[[Tensor], Tensor], ones: Tensor) -> Tensor:
    """Halves each length until it is good. One that never is becomes 0."""

    def shorten(count: Tensor, length: Tensor, was_good: Tensor) -> Any:
        length = ops.where(was_good, length, length / 2)
        return count + 1, length, is_good(length)

    _, length, found = ops.while_loop(
        lambda count, _, found: (count < _HALVINGS) & ~ops.all(found),
        shorten,
        (ops.zeros((), "int32"), 2 * ones, ones < 0),
    )
    return length * ops.cast(found, dtype_of(ones))
