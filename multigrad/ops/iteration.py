"""Finds z = apply(z), by plain iteration or with Anderson's acceleration."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.ops.common import largest

Apply = Callable[[Tensor], Tensor]
_WINDOW = 8  # Iterations between two looks at the small entries.
_MEMORY = 8  # How many earlier steps Anderson's method blends.
_PATIENCE = 30  # Iterations without a smaller move, after which it gives up.


def iterate(
    apply: Apply, start: Tensor, tolerance: float, max_iterations: int, accelerated: bool
) -> tuple[Tensor, Tensor]:
    """Returns the last z, and whether it has converged."""

    is_moving = functools.partial(_is_moving, tolerance)

    def advance(count: Tensor, z: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        new = apply(z)
        return count + 1, new, ops.abs(new - z)

    first = ops.zeros((), "int32"), start, ops.full_like(start, math.inf)
    if accelerated:  # Plain steps then finish whatever it leaves, which is usually nothing.
        first = _anderson(apply, start, tolerance, max_iterations)

    # First, until the moves are small beside the largest entry.
    count, z, step = ops.while_loop(
        lambda count, z, step: ops.logical_and(count < max_iterations, is_moving(z, step)),
        advance,
        first,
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


def _is_moving(tolerance: float, z: Tensor, step: Tensor) -> Tensor:
    return largest(step) > tolerance * ops.maximum(largest(z), 1)  # False for NaN.


def _anderson(
    apply: Apply, start: Tensor, tolerance: float, max_iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Goes on from the blend of the last results whose moves cancel best (Walker and Ni, 2011).

    Returns the number of iterations, the result that moved least, and that move.
    """
    dtype, flat = ops.dtype(start), ops.reshape(start, (-1,))
    ridge = ops.eye(_MEMORY, dtype=dtype) * (10 * float(np.finfo(dtype).eps))

    def goes_on(count: Tensor, idle: Tensor, best: Tensor, step: Tensor, *_: Tensor) -> Tensor:
        is_moving = _is_moving(tolerance, best, step)
        is_unsettled = ops.logical_or(is_moving, ops.any(step > tolerance * ops.abs(best)))
        has_patience = idle < ops.where(is_moving, _PATIENCE, _WINDOW // 2)
        return ops.logical_and(count < max_iterations, ops.logical_and(is_unsettled, has_patience))

    def advance(
        count: Tensor, idle: Tensor, best: Tensor, step: Tensor, z: Tensor, *past: Tensor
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
        z = result - (ops.transpose(ops.solve(gram, moves @ move[:, None])) @ results)[0]
        is_best = ops.logical_or(count == 0, largest(move) < largest(step))
        best, step = ops.where(is_best, result, best), ops.where(is_best, ops.abs(move), step)
        idle = ops.where(is_best, ops.zeros_like(idle), idle + 1)
        return count + 1, idle, best, step, z, result, move, results, moves

    zero, zeros = ops.zeros((), "int32"), ops.zeros_like(flat)
    history = ops.stack([zeros] * _MEMORY)
    first = zero, zero, flat, ops.full_like(flat, math.inf), flat, zeros, zeros, history, history
    count, _, best, step, *_ = ops.while_loop(goes_on, advance, first)
    return count, ops.reshape(best, ops.shape(start)), ops.reshape(step, ops.shape(start))
