"""Line searches for Newton's method. Each returns the move, whether it is stuck, and its number of trials."""

from collections.abc import Callable
from typing import Any

from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of
from multigrad.ops.solving.equation import Equation
from multigrad.ops.solving.matrix import Jacobian
from multigrad.ops.solving.vectors import epsilon_of, or_one

_SUFFICIENT = 1e-4  # The share of the predicted decrease that a step must give (Armijo's rule).
_HALVINGS = 40


def lower_residual(
    equation: Equation, inputs: Any, z: Tensor, step: Tensor, jacobian: Jacobian
) -> tuple[Tensor, Tensor, Tensor]:
    """Shortens the step until the residual falls enough. Independent rows get their own lengths.

    The residual must halve, beat the linear prediction, or fall and stay close to that prediction.
    """

    top = jacobian.largest_in_system

    def squares(residual: Tensor) -> Tensor:
        return jacobian.sum_in_system(ops.square(residual / unit))

    unit = or_one(top(jacobian.value))
    before, is_near = squares(jacobian.value), top(step) <= equation.allowed_error(top(z))

    def is_good(length: Tensor) -> Tensor:
        residual = equation.residual(z + length * step, inputs)
        after, surprise = squares(residual), squares(residual - (1 - length) * jacobian.value)
        # A slight fall is not enough: it can hide one unknown's run to where the residual is flat.
        helps = (after < before * ops.maximum(ops.square(1 - length), 0.25)) | (
            (after < before) & (surprise < (0.9 * length) ** 2 * before)
        )
        return helps | (is_near & ops.isfinite(after))  # Rounding may hide what a short step gains.

    length, trials = _backtrack(is_good, ops.ones_like(z))
    return length * step, ops.any(ops.equal(length, 0)) & ~ops.any((length > 0) & ~is_near), trials


def lower_objective(
    equation: Equation, inputs: Any, z: Tensor, step: Tensor, gradient: Tensor, is_near: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Shortens the step until the objective falls enough, unless it `is_near` the minimum."""
    objective: Any = equation.objective
    before, slope = objective(z, inputs), ops.sum(gradient * step)

    def is_good(length: Tensor) -> Tensor:
        trial = z + length * step
        after = objective(trial, inputs)
        is_lower = ((after < before + _SUFFICIENT * length * slope) | is_near) & ops.isfinite(after)
        # The objective is flat to rounding long before its gradient is (Hager and Zhang, 2005).
        is_level = ops.abs(after - before) <= epsilon_of(z) ** 0.5 * ops.abs(before)
        return ops.cond(
            is_level & ~is_lower,
            lambda: ops.abs(ops.sum(equation.residual(trial, inputs) * step)) < -0.1 * slope,
            lambda: is_lower,
        )

    length, trials = _backtrack(is_good, ops.ones((), dtype_of(z)))
    return length * step, ops.equal(length, 0), trials


def _backtrack(is_good: Callable[[Tensor], Tensor], ones: Tensor) -> tuple[Tensor, Tensor]:
    """Halves each length until it is good. One that never is becomes 0."""

    def shorten(count: Tensor, length: Tensor, was_good: Tensor) -> Any:
        length = ops.where(was_good, length, length / 2)
        return count + 1, length, is_good(length)

    count, length, found = ops.while_loop(
        lambda count, _, found: (count < _HALVINGS) & ~ops.all(found),
        shorten,
        (ops.zeros((), "int32"), 2 * ones, ones < 0),
    )
    return length * ops.cast(found, dtype_of(ones)), count
