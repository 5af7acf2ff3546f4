"""Shortens a Newton step until it helps. Each search returns the move, and whether it found none."""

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
) -> tuple[Tensor, Tensor]:
    """Independent rows each get their own length."""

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
    return length * step, ops.any(ops.equal(length, 0)) & ~ops.any((length > 0) & ~is_near)


def lower_objective(
    equation: Equation, inputs: Any, z: Tensor, step: Tensor, gradient: Tensor, is_near: Tensor
) -> tuple[Tensor, Tensor]:
    """A step that `is_near` the minimum is taken whole."""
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

    length = _backtrack(is_good, ops.ones((), dtype_of(z)))
    return length * step, ops.equal(length, 0)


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
