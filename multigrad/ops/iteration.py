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
_HORIZON = 1000  # The most iterations for which a drift is taken to go on.


def iterate(
    apply: Apply,
    start: Tensor,
    tolerance: float,
    max_iterations: int,
    *,
    accelerated: bool,
    checked: bool,
) -> Tensor:
    """Returns the last z. If `checked`, it is all NaN unless it has converged.

    That check looks at a whole window of iterations, which may end beyond `max_iterations`.
    """

    is_moving = functools.partial(_is_moving, tolerance)

    def advance(count: Tensor, z: Tensor, _: Tensor, peak: Tensor) -> tuple[Tensor, ...]:
        """`peak` is the largest size that each entry has had."""
        new = apply(z)
        return count + 1, new, ops.abs(new - z), ops.maximum(peak, ops.abs(new))

    first = ops.zeros((), "int32"), start, ops.full_like(start, math.inf), ops.abs(start)
    if accelerated:  # Plain steps then finish whatever it leaves, which is usually nothing.
        first = _anderson(apply, start, tolerance, max_iterations)

    # First, until the moves are small beside the largest entry.
    count, z, step, peak = ops.while_loop(
        lambda count, z, step, _: ops.logical_and(count < max_iterations, is_moving(z, step)),
        advance,
        first,
    )

    # Then until they are small beside their own entry. One that tends to zero is done once it has
    # fallen far below anything that rounding could resolve.
    floor = ops.maximum(ops.abs(start), step) * float(np.finfo(ops.dtype(z)).eps) ** 2
    limit = ops.maximum(count + 1, max_iterations) if checked else max_iterations

    def is_unsettled(z: Tensor, step: Tensor) -> Tensor:
        return step > tolerance * ops.maximum(ops.abs(z), floor)

    def run_window(
        count: Tensor, z: Tensor, step: Tensor, peak: Tensor, record: Tensor, *_: Tensor
    ) -> Any:
        def once(_: Any, carry: Any) -> Any:
            z, step, peak = advance(0, *carry[:3])[1:]
            return z, step, peak, ops.maximum(carry[3], step)

        length = ops.minimum(max_iterations - count, _WINDOW)
        if checked:
            length = ops.full_like(length, _WINDOW)
        new, step, peak, widest = ops.fori_loop(0, length, once, (z, step, peak, ops.zeros_like(z)))
        # An entry that only jitters with rounding neither slows down nor gets anywhere.
        unsettled, drifts = is_unsettled(new, step), ops.abs(new - z) > _WINDOW / 2 * widest
        goes_on = ops.any(ops.logical_and(unsettled, ops.logical_or(widest < record, drifts)))
        drift = ops.where(ops.logical_and(unsettled, drifts), step, ops.zeros_like(step))
        is_far = _is_far(tolerance, new, drift, widest, peak)
        # A change may take many iterations to come round, so a window at rest sets no record.
        record = ops.where(widest > 0, ops.minimum(record, widest), record)
        return count + length, new, step, peak, record, is_far, goes_on

    goes_on = ops.logical_and(ops.logical_not(is_moving(z, step)), ops.any(is_unsettled(z, step)))
    _, z, step, _, _, is_far, _ = ops.while_loop(
        lambda count, *rest: ops.logical_and(count < limit, rest[-1]),
        run_window,
        (count, z, step, peak, ops.full_like(z, math.inf), ops.zeros_like(goes_on), goes_on),
    )
    if not checked:
        return z
    is_lost = ops.logical_not(ops.all(ops.isfinite(z + step)))
    return ops.where(ops.any(ops.stack([is_moving(z, step), is_far, is_lost])), z + math.nan, z)


def _is_far(tolerance: float, z: Tensor, step: Tensor, widest: Tensor, peak: Tensor) -> Tensor:
    """Whether an entry whose steps fell from `widest` to `step` in a window has a long way to go.

    That is more than the cube root of the tolerance, 1% by default, of the largest size that it has had.
    """
    slowing = (1 - step / ops.where(widest > 0, widest, ops.ones_like(widest))) / (_WINDOW - 1)
    left = step / ops.maximum(slowing, 1 / _HORIZON)
    negligible = tolerance * ops.minimum(largest(z), 1)
    return ops.any(left > ops.maximum(tolerance ** (1 / 3) * peak, negligible))


def _is_moving(tolerance: float, z: Tensor, step: Tensor) -> Tensor:
    return largest(step) > tolerance * ops.maximum(largest(z), 1)  # False for NaN.


def _anderson(
    apply: Apply, start: Tensor, tolerance: float, max_iterations: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Goes on from the blend of the last results whose moves cancel best (Walker and Ni, 2011).

    Returns the number of iterations, the result that moved least, that move, and each entry's peak size.
    """
    dtype, flat = ops.dtype(start), ops.reshape(start, (-1,))
    ridge = ops.eye(_MEMORY, dtype=dtype) * (10 * float(np.finfo(dtype).eps))

    def goes_on(count: Tensor, idle: Tensor, best: Tensor, step: Tensor, *_: Tensor) -> Tensor:
        is_moving = _is_moving(tolerance, best, step)
        is_unsettled = ops.logical_or(is_moving, ops.any(step > tolerance * ops.abs(best)))
        has_patience = idle < ops.where(is_moving, _PATIENCE, _WINDOW // 2)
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
    count, _, *found = ops.while_loop(goes_on, advance, (*first, zeros, zeros, history, history))
    best, step, peak = (ops.reshape(x, ops.shape(start)) for x in found[:3])
    return count, best, step, peak


def _inverse(size: Tensor) -> Tensor:
    """1/size, kept finite."""
    return 1 / ops.maximum(size, ops.full_like(size, np.finfo(ops.dtype(size)).tiny))
