"""A fixed point, differentiated by the implicit function theorem."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.core.op import op
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_differentiable, may_equal, widen_half
from multigrad.ops.common import (
    in_own_dtypes,
    largest,
    require,
    require_count,
    require_floats,
    require_positive,
)
from multigrad.transforms.forward import jvp
from multigrad.transforms.reverse import vjp

_WINDOW = 8  # Iterations between two looks at the small entries.


@op(name="multigrad.fixed_point")
@in_own_dtypes
def fixed_point(
    z0: Tensor,
    params: Any = (),
    *,
    fn: Callable[..., Tensor],
    tolerance: float = 1e-6,
    max_iterations: int = 1000,
) -> Tensor:
    """Solves z = fn(z, *params) by iterating from `z0`, in memory that does not grow with the iterations.

    The backward solves u = dy + (∂fn/∂z)ᵀu in the same way, and returns (∂fn/∂params)ᵀu (Christianson,
    1994). `z0` gets no gradient. If either pass fails to converge, its whole result is NaN.

    Args:
        z0: A tensor. Half precision is iterated in float32.
        params: A tuple or list of all that `fn` needs gradients for.
        fn: A contraction in `z`.
        tolerance: Stops when each entry moves by at most this share of its own size, or only by
            rounding. With a contraction factor ρ, the error is up to ρ/(1 − ρ) times that. It has
            failed only if an entry still moves by more than this times max(1, the largest entry).
        max_iterations: The limit for each pass.

    Example:
        >>> root = mg.ops.fixed_point.with_options(fn=lambda z, a: (z + a / z) / 2)
        >>> float(root(1.0, (4.0,))), float(mg.grad(lambda a: root(1.0, (a,)))(4.0))
        (2.0, 0.25)
    """
    require_floats("fixed_point", z0=z0)
    require_positive("fixed_point", tolerance=tolerance)
    require_count("fixed_point", max_iterations=max_iterations)
    require(callable(fn), "fixed_point", f"needs a function as `fn`, not {fn!r}")
    require(
        isinstance(params, (tuple, list)), "fixed_point", "needs a tuple as `params`, such as (w,)"
    )
    start, params = nests.map_leaves(widen_half, (z0, params))

    def apply(z: Tensor) -> Tensor:
        new = fn(z, *params)
        found = tuple(getattr(new, "shape", ()))
        require(
            may_equal(found, z.shape),
            "fixed_point",
            f"needs `fn` to keep the shape {tuple(z.shape)}, but it gave {found}",
        )
        return ops.reshape(ops.cast(new, ops.dtype(z)), ops.shape(z))

    z, converged = _iterate(apply, start, tolerance, max_iterations)
    return ops.cast(ops.where(converged, z, z + math.nan), ops.dtype(z0))


@fixed_point.backward
@in_own_dtypes
def _(
    dy: Tensor, params: Any, output: Tensor, fn: Any, tolerance: float, max_iterations: int
) -> Any:
    dy, z, params = nests.map_leaves(widen_half, (dy, output, params))
    u = _solve_linear(_adjoint, fn, dy, z, params, tolerance, max_iterations)
    return None, vjp(lambda *params: fn(z, *params), *params)[1](u + 0 * z)


@fixed_point.jvp
@in_own_dtypes
def _(
    dx: Any, params: Any, output: Tensor, fn: Any, tolerance: float, max_iterations: int
) -> Tensor:
    """Solves dz = (∂fn/∂params)·dparams + (∂fn/∂z)·dz."""
    d_params, z, params = nests.map_leaves(widen_half, (dx[1], output, params))
    d_params = nests.map_leaves(lambda x: x if is_differentiable(dtype_of(x)) else None, d_params)
    _, drive = jvp(lambda *params: fn(z, *params), params, d_params)
    return _solve_linear(_tangent, fn, drive, z, params, tolerance, max_iterations) + 0 * z


def _solve_linear(
    step: Callable[..., Tensor], fn: Any, drive: Tensor, z: Tensor, params: Any, *limits: Any
) -> Tensor:
    """The tolerance is relative to `drive`, however small. Solving by this op gives higher derivatives."""
    size = ops.stop_gradient(largest(drive))
    size = ops.where(size > 0, size, ops.ones_like(size))
    options = dict(zip(("tolerance", "max_iterations"), limits, strict=True))
    linear = functools.partial(step, fn)  # Unlike a closure, it is one option at every call.
    return size * fixed_point(drive / size, (drive / size, z, params), fn=linear, **options)  # type: ignore[arg-type]


def _tangent(
    fn: Callable[..., Tensor], dz: Tensor, drive: Tensor, z: Tensor, params: Any
) -> Tensor:
    return drive + jvp(lambda z: fn(z, *params), (z,), (dz,))[1]


def _adjoint(fn: Callable[..., Tensor], u: Tensor, dy: Tensor, z: Tensor, params: Any) -> Tensor:
    return dy + vjp(lambda z: fn(z, *params), z)[1](u)[0]


def _iterate(
    apply: Callable[[Tensor], Tensor], start: Tensor, tolerance: float, max_iterations: int
) -> tuple[Tensor, Tensor]:
    """Returns the last z, and whether it has converged."""

    def is_moving(z: Tensor, step: Tensor) -> Tensor:
        return largest(step) > tolerance * ops.maximum(largest(z), 1)  # False for NaN.

    def advance(count: Tensor, z: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        new = apply(z)
        return count + 1, new, ops.abs(new - z)

    # First, until the moves are small beside the largest entry.
    count, z, step = ops.while_loop(
        lambda count, z, step: ops.logical_and(count < max_iterations, is_moving(z, step)),
        advance,
        (ops.zeros((), "int32"), start, ops.full_like(start, math.inf)),
    )

    # Then until they are small beside their own entry. One that tends to zero is done once it has
    # fallen far below anything that rounding could resolve.
    floor = ops.maximum(ops.abs(start), step) * float(np.finfo(ops.dtype(z)).eps) ** 2

    def is_unsettled(z: Tensor, step: Tensor) -> Tensor:
        return step > tolerance * ops.maximum(ops.abs(z), floor)

    def run_window(count: Tensor, z: Tensor, step: Tensor, record: Tensor, _: Tensor) -> Any:
        def once(_: Any, carry: Any) -> Any:
            _, z, step = advance(0, carry[0], None)
            return z, step, ops.maximum(carry[2], step)

        length = ops.minimum(max_iterations - count, _WINDOW)
        new, step, widest = ops.fori_loop(0, length, once, (z, step, ops.zeros_like(z)))
        # An entry that only jitters with rounding neither slows down nor gets anywhere.
        progresses = ops.logical_or(widest < record, ops.abs(new - z) > _WINDOW / 2 * widest)
        goes_on = ops.any(ops.logical_and(is_unsettled(new, step), progresses))
        # A change may take many iterations to come round, so a window at rest sets no record.
        record = ops.where(widest > 0, ops.minimum(record, widest), record)
        return count + length, new, step, record, goes_on

    _, z, step, _, _ = ops.while_loop(
        lambda count, *rest: ops.logical_and(count < max_iterations, rest[-1]),
        run_window,
        (count, z, step, ops.full_like(z, math.inf), ops.any(is_unsettled(z, step))),
    )
    return z, ops.logical_and(ops.logical_not(is_moving(z, step)), ops.all(ops.isfinite(z + step)))
