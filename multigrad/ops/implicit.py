"""A fixed point, differentiated by the implicit function theorem."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import (
    call_context,
    current_scope,
    in_call_context,
    mask_of,
    set_mask,
)
from multigrad.core.op import declaration_of, op
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    cast,
    dtype_of,
    is_differentiable,
    is_tensor,
    may_equal,
    widen_half,
    widest,
)
from multigrad.ops.common import (
    in_own_dtypes,
    largest,
    require,
    require_count,
    require_floats,
    require_positive,
)
from multigrad.ops.iteration import iterate
from multigrad.transforms.forward import jvp
from multigrad.transforms.gradients import vjp
from multigrad.transforms.lifting import lift
from multigrad.variables.scope import current_value

_NAME = "fixed_point"
_HALF_ROUNDING = {"float16": 2.0**-9, "bfloat16": 2.0**-6}  # Twice their epsilon.
_CHOICES = {"solver": ("iterate", "anderson"), "on_limit": ("nan", "last")}


@op(name=f"multigrad.{_NAME}", linear=True)
@in_own_dtypes
def fixed_point(
    z0: Any,
    params: Any = (),
    *,
    fn: Callable[..., Any],
    tolerance: float = 1e-6,
    max_iterations: int = 1000,
    solver: str = "iterate",
    on_limit: str = "nan",
) -> Any:
    """Solves z = fn(z, *params) by iterating from `z0`, in memory that does not grow with the iterations.

    The backward solves u = dy + (∂fn/∂z)ᵀu in the same way, and returns (∂fn/∂params)ᵀu (Christianson,
    1994). `z0` gets no gradient.

    Args:
        z0: A tensor or a nest of them. Half precision is iterated in float32.
        params: A tuple or list of all the tensors that `fn` needs gradients for.
        fn: A contraction in `z`, for either solver: otherwise Anderson's may return a point that repels.
            It may be a layer, or call layers, whose weights then get gradients.
        tolerance: Stops when each entry moves by at most this share of its own size, or only by
            rounding. With a contraction factor ρ, the error is up to ρ/(1 − ρ) times that. At the limit,
            it has failed if an entry still moves by more than this times max(1, the largest entry), or
            if a small entry is still drifting and far from its end.
        max_iterations: The limit for each pass. The test for failure may take up to eight more.
        solver: "iterate", or "anderson", which blends the last eight steps and often needs far fewer.
        on_limit: What a pass that has not converged gives: "nan" for its whole result, or its "last"
            iterate, which makes `max_iterations` a fixed budget.

    Examples:
        >>> root = mg.ops.fixed_point.with_options(fn=lambda z, a: (z + a / z) / 2)
        >>> float(root(1.0, (4.0,))), float(mg.grad(lambda a: root(1.0, (a,)))(4.0))
        (2.0, 0.25)
    """
    _check(z0, params, fn)
    require_positive(_NAME, tolerance=tolerance)
    require_count(_NAME, max_iterations=max_iterations)
    for name, value in (("solver", solver), ("on_limit", on_limit)):
        require(
            value in _CHOICES[name],
            _NAME,
            f"needs one of {_CHOICES[name]} as `{name}`, not {value!r}",
        )
    start, params = nests.map_leaves(widen_half, (z0, params))
    parts, structure = nests.flatten(start)

    def apply(joined: Tensor) -> Tensor:
        z = nests.unflatten(structure, _split(joined, parts))
        return _join(nests.flatten(_step(fn, z, params))[0])

    with plugin().setting("reused loops"):
        z = iterate(
            apply,
            _join(parts),
            tolerance,
            max_iterations,
            accelerated=solver == "anderson",
            checked=on_limit == "nan",
        )
    return nests.unflatten(structure, _split(z, nests.flatten(z0)[0]))


@fixed_point.backward
@in_own_dtypes
def _(
    dy: Any,
    params: Any,
    output: Any,
    fn: Any,
    tolerance: float,
    max_iterations: int,
    solver: str,
    on_limit: str,
) -> Any:
    dy, z, params = nests.map_leaves(widen_half, (dy, output, params))
    u = _solve_linear(
        _Linearized(_adjoint, fn), dy, z, params, tolerance, max_iterations, solver, on_limit
    )
    return None, vjp(lambda *params: _step(fn, z, params), *params)[1](u)


@fixed_point.jvp
@in_own_dtypes
def _(
    dx: Any,
    params: Any,
    output: Any,
    fn: Any,
    tolerance: float,
    max_iterations: int,
    solver: str,
    on_limit: str,
) -> Any:
    """Solves dz = (∂fn/∂params)·dparams + (∂fn/∂z)·dz."""
    d_params, z, params = nests.map_leaves(widen_half, (dx[1], output, params))
    d_params = nests.map_leaves(lambda x: x if is_differentiable(dtype_of(x)) else None, d_params)
    _, drive = jvp(lambda *params: _step(fn, z, params), params, d_params)
    return _solve_linear(
        _Linearized(_tangent, fn), drive, z, params, tolerance, max_iterations, solver, on_limit
    )


def _check(z0: Any, params: Any, fn: Any) -> None:
    for leaf in nests.flatten(z0)[0] or [None]:
        require_floats(_NAME, z0=leaf)
    require(callable(fn), _NAME, f"needs a function or a layer as `fn`, not {fn!r}")
    require(isinstance(params, (tuple, list)), _NAME, "needs a tuple as `params`, such as (w,)")


def _step(fn: Callable[..., Any], z: Any, params: Sequence[Any]) -> Any:
    """`fn(z, *params)`, in exactly the form of `z`."""
    old, structure = nests.flatten(z)
    new = nests.align(structure, returned := fn(z, *params)) or [None] * len(old)
    fits = all(
        hasattr(y, "shape") and may_equal(y.shape, x.shape) for x, y in zip(old, new, strict=True)
    )
    wanted = tuple(z.shape) if structure == nests.LEAF else nests.outline_of(z)
    require(
        fits,
        _NAME,
        f"needs `fn` to keep the shape {wanted}, but it gave {nests.outline_of(returned)}",
    )
    return nests.unflatten(structure, list(map(_like, new, old)))


def _like(new: Tensor, old: Tensor) -> Tensor:
    return ops.reshape(cast(new, dtype_of(old)), ops.shape(old))


def _join(parts: Sequence[Tensor]) -> Tensor:
    dtype = widest(list(map(dtype_of, parts)))
    return parts[0] if len(parts) == 1 else plugin().join([cast(x, dtype) for x in parts])


def _split(joined: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    if len(like) == 1:
        return [cast(joined, dtype_of(like[0]))]
    ends = itertools.pairwise(
        itertools.accumulate((math.prod(ops.shape(x)) for x in like), initial=0)
    )
    return [_like(joined[start:stop], x) for (start, stop), x in zip(ends, like, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Linearized:
    """The `fn` of a derivative's own fixed point. Unlike a closure, it is one option at every call."""

    step: Callable[..., Any]
    fn: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.step(self.fn, *arguments)


def _solve_linear(
    fn: _Linearized,
    drive: Any,
    z: Any,
    params: Any,
    tolerance: float,
    max_iterations: int,
    solver: str,
    on_limit: str,
) -> Any:
    """The tolerance is relative to `drive`, however small. Solving by this op gives higher derivatives."""
    size = ops.stop_gradient(largest(_join(nests.flatten(drive)[0])))
    size = ops.where(size > 0, size, ops.ones_like(size))
    unit = nests.map_leaves(lambda x: x / cast(size, dtype_of(x)), drive)
    solution = fixed_point(
        unit,
        (unit, z, params),
        fn=fn,
        tolerance=tolerance,
        max_iterations=max_iterations,
        solver=solver,
        on_limit=on_limit,
    )
    solution = nests.map_leaves(lambda x: x * cast(size, dtype_of(x)), solution)
    return _sum(solution, nests.map_leaves(lambda x: 0 * x, z))  # NaN, if the forward failed.


def _tangent(fn: Callable[..., Any], dz: Any, drive: Any, z: Any, params: Any) -> Any:
    return _sum(drive, jvp(lambda z: _step(fn, z, params), (z,), (dz,))[1])


def _adjoint(fn: Callable[..., Any], u: Any, dy: Any, z: Any, params: Any) -> Any:
    return _sum(dy, vjp(lambda z: _step(fn, z, params), z)[1](u)[0])


def _sum(first: Any, second: Any) -> Any:
    leaves, structure = nests.flatten(first)
    return nests.unflatten(structure, list(map(operator.add, leaves, nests.flatten(second)[0])))


def _with_weights_as_params(
    inputs: tuple[Any, ...], options: Mapping[str, Any]
) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Rewrites a call whose `fn` reads variables as one that gets their values in `params`."""
    (z0, params), fn, context = inputs, options["fn"], call_context()
    if isinstance(fn, _Linearized):  # It is pure already.
        return inputs, options
    _check(z0, params, fn)
    masks = [mask_of(x) for x in nests.flatten(params)[0]]
    dtypes: set[str] = set()

    def with_layers(z: Any, params: Any, masks: Any) -> Any:
        """Each pass shows the layers the same `training` and masks, though one runs outside their call."""
        leaves, structure = nests.flatten(params)
        for index in (index for index, mask in enumerate(masks) if mask is not None):
            leaves[index] = ops.copy(leaves[index])
            set_mask(leaves[index], masks[index])
        with in_call_context(context):
            new = fn(z, *nests.unflatten(structure, leaves))
        scope = current_scope()
        require(
            scope is None or not scope.would_lose_losses(),
            _NAME,
            "can't keep a loss that `fn` adds. Add it outside",
        )
        dtypes.update(dtype_of(x) for x in nests.flatten(new)[0] if is_tensor(x))
        return new

    pure, variables = lift(with_layers, *nests.map_leaves(widen_half, (z0, params)), masks)
    if not variables and all(mask is None for mask in masks):
        return inputs, options
    # A frozen variable may be assigned to before the backward runs.
    values = [current_value(v) if v.trainable else ops.copy(current_value(v)) for v in variables]
    dtypes_of_values = list(map(dtype_of, values))

    def step(z: Any, values: Any, params: Any, masks: Any) -> Any:
        return pure(list(map(cast, values, dtypes_of_values)), z, params, masks)

    changed: dict[str, Any] = {"fn": step}
    # Such layers can't settle beyond their own rounding.
    if halves := dtypes.intersection(_HALF_ROUNDING):
        changed["tolerance"] = max(options["tolerance"], *map(_HALF_ROUNDING.__getitem__, halves))
    return (z0, (values, params, masks)), {**options, **changed}


declaration_of(fixed_point).accept_layers("fn", _with_weights_as_params)
