"""A fixed point, differentiated by the implicit function theorem."""

import math
from collections.abc import Callable
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.core.op import op
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import may_equal, widen_half
from multigrad.ops.common import require, require_count, require_floats, require_positive
from multigrad.transforms.reverse import vjp


@op(name="multigrad.fixed_point")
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
        tolerance: Stops when no entry moves by more than this, times max(1, |z|). With a contraction
            factor ρ, the error is up to ρ/(1 − ρ) times that.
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

    def advance(count: Tensor, z: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        new = fn(z, *params)
        found = tuple(getattr(new, "shape", ()))
        require(
            may_equal(found, z.shape),
            "fixed_point",
            f"needs `fn` to keep the shape {tuple(z.shape)}, but it gave {found}",
        )
        new = ops.reshape(ops.cast(new, ops.dtype(z)), ops.shape(z))
        return count + 1, new, _largest(new - z) / ops.maximum(_largest(new), 1)

    def goes_on(count: Tensor, _: Tensor, change: Tensor) -> Tensor:
        return ops.logical_and(count < max_iterations, change > tolerance)  # NaN stops too.

    first = advance(ops.zeros((), "int32"), start, None)
    _, z, change = ops.while_loop(goes_on, advance, first)
    converged = ops.logical_and(change <= tolerance, ops.all(ops.isfinite(z)))
    return ops.cast(ops.where(converged, z, z + math.nan), ops.dtype(z0))


@fixed_point.backward
def _(
    dy: Tensor, params: Any, output: Tensor, fn: Any, tolerance: float, max_iterations: int
) -> Any:
    dy, z, params = nests.map_leaves(widen_half, (dy, output, params))

    def adjoint(u: Tensor, dy: Tensor, z: Tensor, params: Any) -> Tensor:
        return dy + vjp(lambda z: fn(z, *params), z)[1](u)[0]

    # The tolerance is relative to dy, however small. Solving by this op gives higher derivatives too.
    size = ops.stop_gradient(_largest(dy))
    size = ops.where(size > 0, size, ops.ones_like(size))
    limits = {"tolerance": tolerance, "max_iterations": max_iterations}
    u = size * fixed_point(dy / size, (dy / size, z, params), fn=adjoint, **limits)  # type: ignore[arg-type]
    return None, vjp(lambda *params: fn(z, *params), *params)[1](u + 0 * z)


def _largest(x: Tensor) -> Tensor:
    return ops.max(ops.abs(x))
