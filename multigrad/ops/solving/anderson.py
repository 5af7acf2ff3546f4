"""Anderson's acceleration of a fixed-point iteration."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.ops.common import largest

Apply = Callable[[Tensor], Tensor]
_MEMORY = 8  # How many earlier steps are blended.
_PATIENCE = 30  # Iterations without a smaller move, after which the method gives up.
_LAST_PATIENCE = 4  # The same, once only small entries are left.


def anderson(
    apply: Apply, start: Tensor, tolerance: float, max_iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Iterates from the blend of recent results that minimizes the residual (Walker and Ni, 2011).

    Returns the number of iterations, the result that moved least, and each entry's peak size.
    """
    dtype, flat = ops.dtype(start), ops.reshape(start, (-1,))
    ridge = ops.eye(_MEMORY, dtype=dtype) * (10 * float(np.finfo(dtype).eps))

    def goes_on(count: Tensor, idle: Tensor, best: Tensor, step: Tensor, *_: Tensor) -> Tensor:
        is_moving = _is_moving(tolerance, best, step)
        is_unsettled = ops.logical_or(is_moving, ops.any(step > tolerance * ops.abs(best)))
        has_patience = ops.where(is_moving, idle < _PATIENCE, idle < _LAST_PATIENCE)
        return ops.logical_and(count < max_iterations, ops.logical_and(is_unsettled, has_patience))

    def advance(
        count: Tensor,
        idle: Tensor,
        best: Tensor,
        step: Tensor,
        peak: Tensor,
        z: Tensor,
        *past: Tensor,
    ) -> Any:
        last_result, last_move, results, moves = past
        result = ops.reshape(apply(ops.reshape(z, ops.shape(start))), ops.shape(z))
        move = result - z
        # Each difference is kept at unit size, which keeps the small system well scaled.
        size = largest(move - last_move)
        is_usable = ops.logical_and(count > 0, size > 0)
        weight = ops.cast(is_usable, dtype) / ops.where(is_usable, size, ops.ones_like(size))
        results = ops.concatenate([results[1:], weight * (result - last_result)[None]])
        moves = ops.concatenate([moves[1:], weight * (move - last_move)[None]])
        gram = moves @ ops.transpose(moves)
        gram = gram + ridge * ops.maximum(gram, 1)
        gram = ops.where(ops.all(ops.isfinite(gram)), gram, ridge)  # A solver may raise on NaN.
        blend = result - (ops.transpose(ops.solve(gram, moves @ move[:, None])) @ results)[0]
        # A point that attracts lies ahead of the plain move. One that repels lies behind it.
        is_ahead = ops.sum((blend - z) * (move * _inverse(largest(move)))) > 0
        z = ops.where(is_ahead, blend, result)
        # Once the large entries only jitter, each move is measured beside its own entry.
        is_rough = ops.logical_or(
            _is_moving(tolerance, best, step), _is_moving(tolerance, result, move)
        )
        sizes = ops.maximum(peak, ops.abs(result))
        units = ops.where(is_rough, ops.ones_like(sizes), _inverse(sizes))
        is_best = ops.logical_or(count == 0, largest(move * units) < largest(step * units))
        best, step = ops.where(is_best, result, best), ops.where(is_best, ops.abs(move), step)
        peak = ops.where(is_best, sizes, peak)
        idle = ops.where(is_best, ops.zeros_like(idle), idle + 1)
        return count + 1, idle, best, step, peak, z, result, move, results, moves

    zero, zeros = ops.zeros((), "int32"), ops.zeros_like(flat)
    history = ops.stack([zeros] * _MEMORY)
    first = zero, zero, flat, ops.full_like(flat, math.inf), ops.abs(flat), flat
    count, _, best, _, peak, *_ = ops.while_loop(
        goes_on, advance, (*first, zeros, zeros, history, history)
    )
    return count, ops.reshape(best, ops.shape(start)), ops.reshape(peak, ops.shape(start))


def _inverse(size: Tensor) -> Tensor:
    """1/size, kept finite."""
    return 1 / ops.maximum(size, ops.full_like(size, np.finfo(ops.dtype(size)).tiny))


def _is_moving(tolerance: float, z: Tensor, step: Tensor) -> Tensor:
    return largest(step) > tolerance * largest(z)  # False for NaN.
