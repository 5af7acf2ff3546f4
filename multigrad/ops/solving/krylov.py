"""Solves A·x = b from products with A alone, by generalized conjugate residuals.

Each iteration makes one direction p, such that q = A·p is orthogonal to the latest few q, and moves
along it as far as lowers the residual (Eisenstat, Elman and Schultz, 1983). With all the directions, that
gives the iterates of GMRES. For a symmetric matrix two are enough, and give those of MINRES.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of
from multigrad.ops.common import largest
from multigrad.ops.solving.failures import Failure, failure_if, first_of
from multigrad.ops.solving.vectors import epsilon_of, is_finite, or_one, size_of

Product = Callable[[Tensor], Tensor]
_FEW, _MANY = 3, 256  # How many directions are kept.
_TRIAL = 64  # Iterations with few, which suit most problems and cost far less.
_MOST_ENTRIES = 2**20  # In the many directions together.


class Solved(NamedTuple):
    """A linear system's solution, why it has failed, and how many iterations it took."""

    x: Tensor
    failure: Tensor
    iterations: Tensor


def krylov(
    times: Product, b: Tensor, budget: Tensor, *, is_symmetric: bool, is_definite: bool
) -> Solved:
    """Lowers the residual by half of the dtype's digits, in at most `budget` iterations.

    If the matrix `is_definite` but bends down along some direction, it fails with an x that goes that way.
    """
    shape, unit = ops.shape(b), or_one(largest(b))
    flat = ops.reshape(b, (-1,)) / unit
    goal = epsilon_of(b) ** 0.5 * _length(flat)

    def run(memory: Any, limit: Tensor, *start: Tensor) -> tuple[Tensor, ...]:
        def flat_times(v: Tensor) -> Tensor:
            return ops.reshape(times(ops.reshape(v, shape)), ops.shape(v))

        return _iterate(flat_times, memory, limit, goal, is_definite, *start)

    start = ops.zeros_like(flat), flat, ops.zeros((), "int32")
    size = size_of(b)
    if size is not None and size <= _TRIAL:
        state = run(size, budget, *start)
    elif is_symmetric:
        state = run(_FEW, budget, *start)
    else:
        count = ops.maximum(ops.shape(flat)[0], 1) if size is None else size
        least, most = (ops.minimum, ops.maximum) if size is None else (min, max)
        many = most(least(least(count, _MANY), _MOST_ENTRIES // count), 2 * _FEW)
        trial = run(_FEW, ops.minimum(budget, _TRIAL), *start)
        state = ops.cond(trial[-1] > 0, lambda: run(many, budget, *trial[:-1]), lambda: trial)
    x, _, iterations, failure = state
    return Solved(ops.reshape(x * unit, shape), failure, iterations)


def _iterate(
    times: Product,
    memory: Any,
    limit: Tensor,
    goal: Tensor,
    is_definite: bool,
    x: Tensor,
    residual: Tensor,
    first: Tensor,
) -> tuple[Tensor, ...]:
    """Goes on from iteration `first`. Returns x, the residual, the count and the failure."""
    epsilon = epsilon_of(x)

    def goes_on(count: Tensor, failure: Tensor, left: Tensor, *_: Tensor) -> Tensor:
        return (count < limit) & ops.equal(failure, 0) & (left > goal)

    def advance(count: Tensor, _: Tensor, left: Tensor, idle: Tensor, *vectors: Tensor) -> Any:
        x, residual, direction, ps, qs = vectors
        image = times(direction)
        scale = or_one(largest(image))
        image = image / scale
        shares = ops.matmul(qs, image)
        p, q = direction / scale - ops.matmul(shares, ps), image - ops.matmul(shares, qs)
        length = _length(q)
        is_new = length > 16 * epsilon * _length(image)
        weight = ops.cast(is_new, dtype_of(x)) / or_one(length)
        p, q = p * weight, q * weight
        move = ops.sum(q * residual)
        new_x, residual = x + move * p, residual - move * q
        new_left = _length(residual)

        idle = (idle + 1) * ops.cast(new_left > 0.9999 * left, "int32")
        failure = failure_if(~is_new | (idle > _MANY), Failure.SINGULAR)
        if is_definite:
            bends_down = ops.sum(direction * image) <= 0
            new_x = ops.where(bends_down, x + direction * or_one(_length(x)), new_x)
            failure = first_of(failure_if(bends_down, Failure.NO_MINIMUM), failure)
        failure = first_of(failure_if(~is_finite(length), Failure.NOT_FINITE), failure)

        # A residual that has hardly changed would give the same direction again (Jiránek et al., 2008).
        direction = residual / or_one(new_left)
        if not is_definite:
            direction = ops.where(ops.abs(move) > 0.01 * left, direction, q)
        row = ops.reshape((count - first) % memory, (1, 1))
        ps, qs = ops.scatter_update(ps, row, p[None]), ops.scatter_update(qs, row, q[None])
        return count + 1, failure, new_left, idle, new_x, residual, direction, ps, qs

    zero, left = ops.zeros_like(first), _length(residual)
    kept = ops.zeros((memory, ops.shape(x)[0]), dtype_of(x))
    vectors = x, residual, residual / or_one(left), kept, kept
    count, failure, left, _, x, residual, *_ = ops.while_loop(
        goes_on, advance, (first, zero, left, zero, *vectors)
    )
    return x, residual, count, first_of(failure, failure_if(left > goal, Failure.UNFINISHED))


def _length(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(x * x))
