"""The implicit function theorem, as an op.

If F(z, p) = 0 defines z, then J·dz = −(∂F/∂p)·dp, where J = ∂F/∂z. So both derivatives are one linear
solve at the solution, however that was found. That solve is this op again, which gives every order.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import is_building
from multigrad.core.declaration import BACKWARD, JVP, Declaration, Linearity
from multigrad.core.op import Op
from multigrad.engine.host_calls import raise_if
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_differentiable
from multigrad.ops.common import largest
from multigrad.ops.solving.equation import Equation, file_without_solver
from multigrad.ops.solving.failures import CAUSES, first_of
from multigrad.ops.solving.matrix import Jacobian
from multigrad.ops.solving.newton import refine
from multigrad.ops.solving.vectors import is_finite, or_one, size_of
from multigrad.transforms.forward import jvp
from multigrad.transforms.gradients import vjp
from multigrad.variables.step import wrap_new_steps


def solution(equation: Equation, start: Tensor, inputs: Any) -> Tensor:
    """Solves the equation from `start`. The result is differentiable by the inputs."""
    if equation.on_limit == "raise":
        wrap_new_steps()  # A step that raises must leave its model whole.
    return op_named(equation.name)(start, inputs, equation=equation)


@functools.cache
def op_named(name: str) -> Op[...]:
    """The solving op under this name, so that an error speaks of the op that the user called."""
    declaration = Declaration(_solve, name)
    declaration.linearity, declaration.forward_hint = Linearity.LINEAR, ""
    declaration.declare_rule(BACKWARD, _backward)
    declaration.declare_rule(JVP, _push)
    return Op(declaration, {})


@contextmanager
def _exactly() -> Iterator[None]:
    """A block without autocast or TF32, whose rounding would stop a solver far short of its tolerance."""
    engine = plugin()
    with (
        engine.setting("own dtypes"),
        engine.setting("full precision"),
        engine.setting("reused loops"),
    ):
        yield


@_exactly()
def _solve(z0: Tensor, params: Any, *, equation: Equation) -> Tensor:
    if is_building() or size_of(z0) == 0:
        return z0
    z, failure = equation.method(equation, z0, params)
    if equation.on_limit == "last":
        return z
    # A derivative needs no test, since its matrix was tested with the solution.
    if not isinstance(equation, _Derivative) and not file_without_solver():
        failure = first_of(failure, equation.failure_at(z, params))
    if equation.on_limit == "raise":
        head = f"Op {equation.name!r} found no {equation.sought}"
        failure = raise_if(failure, [f"{head}: {cause}." for cause in CAUSES.values()])
    return ops.where(ops.equal(failure, 0), z, z + math.nan)


@_exactly()
def _backward(dy: Tensor, params: Any, output: Tensor, equation: Equation) -> Any:
    u = _solve_linearized(equation, output, params, -dy, is_transposed=True)
    return None, vjp(lambda params: equation.residual(output, params), params)[1](u)[0]


@_exactly()
def _push(dx: Any, params: Any, output: Tensor, equation: Equation) -> Tensor:
    tangents = nests.map_leaves(lambda x: x if is_differentiable(dtype_of(x)) else None, dx[1])
    _, drive = jvp(lambda params: equation.residual(output, params), (params,), (tangents,))
    return _solve_linearized(equation, output, params, -drive, is_transposed=False)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Derivative(Equation):
    """J·x = b, or Jᵀ·x = b, for the Jacobian of another equation. The inputs are (b, z, params)."""

    of: Equation
    is_transposed: bool

    sought = "derivative"

    def jacobian(
        self, z: Tensor, inputs: Any, is_transposed: bool = False, **options: Any
    ) -> Jacobian:
        _, solved, params = inputs
        return self.of.jacobian(solved, params, is_transposed != self.is_transposed)


def _solve_linearized(
    equation: Equation, z: Tensor, params: Any, b: Tensor, is_transposed: bool
) -> Tensor:
    def residual(x: Tensor, inputs: Any) -> Tensor:
        b, z, params = inputs

        def f(z: Tensor) -> Tensor:
            return equation.residual(z, params)

        is_pull = is_transposed or equation.objective is not None  # A Hessian is symmetric.
        return (vjp(f, z)[1](x)[0] if is_pull else jvp(f, (z,), (x,))[1]) - b

    derivative = _Derivative(
        equation.name,
        residual,
        lambda self, x, inputs: refine(self, self.jacobian(x, inputs), inputs[0]),
        equation.tolerance,
        equation.linear_iterations,
        equation.on_limit,
        of=equation,
        is_transposed=is_transposed,
    )
    # The tolerance is relative to b, however small. If b has overflowed, loss scaling expects a NaN back.
    is_sound = is_finite(b)
    b = ops.where(is_sound, b, ops.zeros_like(b))
    unit = ops.stop_gradient(or_one(largest(b)))
    x = solution(derivative, ops.stop_gradient(ops.zeros_like(b)), (b / unit, z, params))
    return x * ops.where(is_sound & is_finite(z), unit, unit + math.nan)
