"""Elementwise and blockwise ops, most of whose gradients are chosen and not derived."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from multigrad.base.errors import Unsupported
from multigrad.base.frames import TRAINER_METHODS, running_loops
from multigrad.base.keras_internals import is_building
from multigrad.base.mode import mode
from multigrad.core.declaration import save
from multigrad.core.op import op
from multigrad.engine.rule import Tensor
from multigrad.ops.common import (
    constant,
    largest,
    require,
    require_count,
    require_floats,
    require_positive,
    require_whole_batch,
    widened,
)
from multigrad.variables.models import scales_loss

_ROUNDINGS = {"round": ops.round, "floor": ops.floor, "sign": ops.sign}
_BUMPS = {  # Each has area 1.
    "triangle": lambda u: ops.relu(1 - ops.abs(u)),
    "sigmoid": lambda u: ops.sigmoid(u) * ops.sigmoid(-u),
    "arctan": lambda u: 1 / (constant(math.pi, u) * (1 + u * u)),
}


@op(name="multigrad.straight_through", linear=True)
def straight_through(x: Tensor, *, fn: str | Callable[[Tensor], Tensor] = "round") -> Tensor:
    """y = fn(x) and dx = dy: the straight-through estimator of Bengio et al. (2013).

    `fn` is "round" (halves go to the even side), "floor", "sign", or a function that keeps the shape.

    Examples:
        >>> float(mg.ops.straight_through(1.7)), float(mg.grad(mg.ops.straight_through)(1.7))
        (2.0, 1.0)
    """
    require_floats("straight_through", x=x)
    function = _ROUNDINGS.get(fn) if isinstance(fn, str) else fn
    require(
        callable(function),
        "straight_through",
        f"needs {list(_ROUNDINGS)} or a function as `fn`, not {fn!r}",
    )
    y = function(x)  # type: ignore[misc]
    require(
        y.shape == x.shape, "straight_through", f"needs `fn` to keep the shape {tuple(x.shape)}"
    )
    return ops.cast(y, ops.dtype(x))


@straight_through.backward
def _(dy: Tensor) -> Tensor:
    return dy


@op(name="multigrad.reverse_gradient", linear=True)
def reverse_gradient(x: Tensor, scale: Tensor = 1.0) -> Tensor:
    """y = x and dx = −scale·dy: the gradient reversal of Ganin and Lempitsky (2015).

    `scale` is a scalar input, so it can be a non-trainable variable that a callback changes.

    Examples:
        >>> float(mg.grad(mg.ops.reverse_gradient)(3.0, 0.5))
        -0.5
    """
    require_floats("reverse_gradient", x=x)
    require(
        ops.is_tensor(scale) and not len(scale.shape), "reverse_gradient", "needs a scalar `scale`"
    )
    return x


@reverse_gradient.backward
def _(dy: Tensor, scale: Tensor) -> tuple[Tensor, None]:
    return -ops.cast(scale, ops.dtype(dy)) * dy, None


@op(name="multigrad.clip_gradient", linear=False)
def clip_gradient(x: Tensor, *, value: float | None = None, norm: float | None = None) -> Tensor:
    """y = x, and dx = clip(dy, ±value) or dy·min(1, norm/‖dy‖), as in Pascanu et al. (2013).

    Give one of the two. The norm is over the whole tensor. `fit` with loss scaling, the default under
    `mixed_float16`, is refused, since the limit would apply to the scaled gradient. The op has no forward
    mode.

    Examples:
        >>> float(mg.grad(lambda x: 100 * mg.ops.clip_gradient(x, value=2))(3.0))
        2.0
    """
    require_floats("clip_gradient", x=x)
    require(
        (value is None) != (norm is None),
        "clip_gradient",
        "needs exactly one of `value` and `norm`",
    )
    require_positive("clip_gradient", **({"norm": norm} if value is None else {"value": value}))
    if value is None:
        require_whole_batch(
            "clip_gradient", "`norm`", "Clip in the optimizer, or activations by `value`"
        )
    _refuse_loss_scaling()
    return x


def _refuse_loss_scaling() -> None:
    refusal = Unsupported.of(
        "derivative",
        "Op 'multigrad.clip_gradient' would clip a gradient that the optimizer's loss scale has "
        "multiplied. Clip in the optimizer, use 'mixed_bfloat16', or compile with "
        "`auto_scale_loss=False` and no `loss_scale_factor`.",
    )
    for watch in mode().watches:
        watch.scaling_refusal = refusal
    # Keras's own step runs under no transform of ours.
    loop = None if is_building() else next(running_loops(TRAINER_METHODS), None)
    if loop is not None and loop.method in ("fit", "train_on_batch"):
        optimizers = (x for x in vars(loop.model).values() if isinstance(x, keras.Optimizer))
        if any(map(scales_loss, optimizers)):
            raise refusal


@clip_gradient.backward
def _(dy: Tensor, value: float | None, norm: float) -> Tensor:
    (dy,) = widened(dy)
    if value is not None:
        return ops.clip(dy, constant(-value, dy), constant(value, dy))
    limit = constant(norm, dy)
    unit = ops.stop_gradient(ops.maximum(largest(dy), limit))  # Against overflow.
    squares = ops.maximum(ops.sum(ops.square(dy / unit)), ops.square(limit / unit))
    return dy / unit * (limit / ops.sqrt(squares))


@op(name="multigrad.spike", linear=True)
def spike(
    v: Tensor, *, threshold: float = 1.0, surrogate: str = "triangle", width: float = 1.0
) -> Tensor:
    """y = 1 where v > threshold and else 0, with a surrogate gradient (Neftci et al., 2019).

    With u = (v − threshold)/width, dv = dy·f(u)/width. f is max(0, 1 − |u|) for "triangle",
    σ(u)σ(−u) for "sigmoid" and 1/(π(1 + u²)) for "arctan".

    Examples:
        >>> float(mg.ops.spike(0.75)), float(mg.grad(mg.ops.spike)(0.75))
        (0.0, 0.75)
    """
    require_floats("spike", v=v)
    require_positive("spike", width=width)
    require(
        isinstance(threshold, numbers.Real),
        "spike",
        f"needs a number as `threshold`, not {threshold!r}",
    )
    require(
        surrogate in list(_BUMPS),
        "spike",
        f"needs one of {list(_BUMPS)} as `surrogate`, not {surrogate!r}",
    )
    return ops.cast(v > constant(threshold, v), ops.dtype(v))


@spike.backward
def _(dy: Tensor, v: Tensor, threshold: float, surrogate: str, width: float) -> Tensor:
    dy, v = widened(dy, v)
    return (
        dy
        * _BUMPS[surrogate]((v - constant(threshold, v)) / constant(width, v))
        / constant(width, v)
    )


@op(name="multigrad.learned_step_quantize", linear=True)
def learned_step_quantize(
    x: Tensor,
    step: Tensor,
    *,
    bits: int = 8,
    signed: bool = True,
    gradient_scale: float | None = None,
) -> Tensor:
    """y = step·round(clip(x/step, low, high)), with a learned step (Esser et al., 2020).

    The levels run from −2^(bits−1) to 2^(bits−1) − 1 if `signed`, and else from 0 to 2^bits − 1. With
    v = x/step strictly between them, dx = dy and dstep = dy·(round(v) − v). Outside, dx = 0 and dstep =
    dy times the level reached. `step` is a scalar or broadcasts to `x`; where it is not positive, y is NaN.

    dstep is multiplied by `gradient_scale`, by default the paper's 1/√(high·N), for N entries per step.
    For activations, N counts the batch axis. An optimizer can carry a small step past zero, so give
    that weight a constraint, or learn its logarithm.

    Examples:
        >>> float(mg.ops.learned_step_quantize(0.8, 0.25, bits=4))
        0.75
    """
    name = "learned_step_quantize"
    require_floats(name, x=x, step=step)
    require_count(name, bits=bits)
    fewest = 2 if signed else 1
    require(fewest <= bits <= 24, name, f"needs `bits` from {fewest} to 24, not {bits}")
    if gradient_scale is None:
        require_whole_batch(name, "its default `gradient_scale`", "Pass one")
    else:
        require_positive(name, gradient_scale=gradient_scale)
    pairs = zip(tuple(step.shape)[::-1], tuple(x.shape)[::-1], strict=False)
    fits = len(step.shape) <= len(x.shape) and all(size in (1, other) for size, other in pairs)
    require(
        fits, name, f"needs `step`, of shape {tuple(step.shape)}, to broadcast to {tuple(x.shape)}"
    )
    wide, step = widened(x, step)
    # XLA turns a division into this product, so all engines must, to round ties alike.
    y = step * ops.round(ops.clip(wide * (1 / step), *_levels(bits, signed)))
    return ops.cast(ops.where(step > 0, y, math.nan), ops.dtype(x))


@learned_step_quantize.backward
def _(dy: Tensor, x: Tensor, step: Tensor, bits: int, signed: bool, gradient_scale: Any) -> Any:
    dy, x, step = widened(dy, x, step)
    low, high = _levels(bits, signed)
    v = x * (1 / step)
    inside = ops.logical_and(v > low, v < high)
    level = ops.round(ops.clip(v, low, high))
    if gradient_scale is None:
        gradient_scale = ops.rsqrt(
            high * ops.cast(ops.size(x), ops.dtype(x)) / math.prod(step.shape)
        )
    return ops.where(inside, dy, 0), gradient_scale * dy * ops.where(inside, level - v, level)


def _levels(bits: int, signed: bool) -> tuple[float, float]:
    return (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1) if signed else (0.0, 2.0**bits - 1)


@op(name="multigrad.block_relu", linear=True)
def block_relu(x: Tensor, *, block_size: int) -> Tensor:
    """Cuts the last axis into blocks. A block with a positive entry passes whole; others become zeros.

    y = m·x and dx = m·dy for that mask m, which is the true gradient.

    Examples:
        >>> ops.convert_to_numpy(mg.ops.block_relu(np.float32([-3, 1, -1, -2]), block_size=2)).tolist()
        [-3.0, 1.0, 0.0, 0.0]
    """
    require_floats("block_relu", x=x)
    require_count("block_relu", block_size=block_size)
    size = x.shape[-1] if len(x.shape) else None
    problem = f"needs `block_size={block_size}` to divide the last axis of {tuple(x.shape)}"
    require(size is not None and size % block_size == 0, "block_relu", problem)
    blocks = ops.reshape(x, (*ops.shape(x)[:-1], x.shape[-1] // block_size, block_size))
    closed = ops.broadcast_to(ops.all(blocks <= 0, axis=-1, keepdims=True), ops.shape(blocks))
    closed = ops.reshape(closed, ops.shape(x))
    return save(ops.where(closed, ops.zeros_like(x), x), closed=closed)


@block_relu.backward
def _(dy: Tensor, closed: Tensor) -> Tensor:
    return ops.where(closed, ops.zeros_like(dy), dy)
