"""Solves A·x = b from products with A alone, by generalized conjugate residuals.

Each iteration makes one direction p, such that q = A·p is orthogonal to the latest few q, and moves
along it as far as lowers the residual (Eisenstat, Elman and Schultz, 1983). With all the directions, that
gives the iterates of GMRES. For a symmetric matrix two are enough, and give those of MINRES.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_tensor
from multigrad.ops.common import largest
from multigrad.ops.solving.failures import Failure, failure_if, first_of
from multigrad.ops.solving.vectors import epsilon_of, or_one, size_of

Product = Callable[[Tensor], Tensor]
_FEW, _MANY = 2, 512  # How many directions are kept. Few suit most systems, and cost far less.
_MOST_ENTRIES = 2**18  # In the many directions together.


class _Stage(NamedTuple):
    """The settings for one run of the iteration.

    The run keeps `memory` directions. It gives up after `patience` iterations in which the residual has
    not fallen to `share` of what it was.
    """

    memory: Any
    patience: int = 2 * _MANY
    share: float = 0.99
    passes: int = 1  # Passes of Gram-Schmidt. With many directions, one loses orthogonality.


class Solved(NamedTuple):
    """A linear system's solution, and its `Failure` code.

    Attributes:
        iterations: How many iterations the solve took. A factorization takes none.
        gain: The most by which the inverse was seen to lengthen a vector.
    """

    x: Tensor
    failure: Tensor
    iterations: Tensor
    gain: Tensor


def krylov(
    times: Product,
    b: Tensor,
    share: Tensor | float,
    budget: Tensor,
    *,
    is_symmetric: bool,
    is_definite: bool,
) -> Solved:
    """Lowers the residual to `share` of b, in at most `budget` iterations.

    With `is_definite`, a direction of negative curvature is a failure, and x then points along it.
    """
    shape, unit = ops.shape(b), or_one(largest(b))
    flat = ops.reshape(b, (-1,)) / unit
    goal = share * _length(flat)

    def run(stage: _Stage, *start: Tensor) -> tuple[Tensor, ...]:
        def flat_times(v: Tensor) -> Tensor:
            return ops.reshape(times(ops.reshape(v, shape)), ops.shape(v))

        return _iterate(flat_times, stage, budget, goal, is_definite, *start)

    start = ops.zeros_like(flat), flat, ops.zeros((), "int32"), ops.zeros_like(unit)
    size = size_of(b)
    if is_symmetric or (size is not None and _many_for(size) == _FEW):
        state = run(_Stage(_FEW), *start)
    else:
        wide = _Stage(_many_for(ops.shape(flat)[0]), passes=2)
        trial = run(_Stage(_FEW, 16, 0.9), *start)
        state = ops.cond(trial[-1] > 0, lambda: run(wide, *trial[:-1]), lambda: trial)
    x, _, iterations, gain, failure = state
    return Solved(ops.reshape(x * unit, shape), failure, iterations, gain)


def _many_for(size: Any) -> Any:
    """How many directions to keep for this many unknowns. `size` may be a tensor or an export's symbol."""
    if is_tensor(size):
        fitting = ops.minimum(size, _MOST_ENTRIES // ops.maximum(size, 1))
        return ops.clip(fitting, _FEW, _MANY)
    fitting = min(size, _MOST_ENTRIES // size) if isinstance(size, int) else 32
    return min(max(fitting, _FEW), _MANY)


def _iterate(
    times: Product,
    stage: _Stage,
    limit: Tensor,
    goal: Tensor,
    is_definite: bool,
    x: Tensor,
    residual: Tensor,
    first: Tensor,
    gain: Tensor,
) -> tuple[Tensor, ...]:
    """Iterates on from number `first`. Returns x, the residual, the count, the gain and the failure."""
    epsilon, memory = epsilon_of(x), stage.memory

    def goes_on(count: Tensor, failure: Tensor, left: Tensor, *_: Tensor) -> Tensor:
        return (count < limit) & ops.equal(failure, 0) & (left > goal)

    def advance(count: Tensor, _: Tensor, left: Tensor, *state: Tensor) -> Any:
        idle, mark, gain, x, residual, direction, ps, qs = state
        image = times(direction)
        scale = or_one(largest(image))
        image = image / scale
        q, shares = image, 0
        for _ in range(stage.passes):
            more = ops.matmul(qs, q)
            q, shares = q - ops.matmul(more, qs), shares + more
        p = direction / scale - ops.matmul(shares, ps)
        length = _length(q)
        is_new = length > 16 * epsilon * _length(image)
        weight = ops.cast(is_new, dtype_of(x)) / or_one(length)
        p, q = p * weight, q * weight
        move, gain = ops.sum(q * residual), ops.maximum(gain, largest(p) / or_one(largest(q)))
        new_x, residual = x + move * p, residual - move * q
        new_left = _length(residual)

        is_idle = new_left > stage.share * mark
        idle, mark = (idle + 1) * ops.cast(is_idle, "int32"), ops.where(is_idle, mark, new_left)
        failure = failure_if(~is_new | (idle > stage.patience), Failure.SINGULAR)
        if is_definite:
            bends_down = ops.sum(direction * image) <= 0
            new_x = ops.where(bends_down, x + direction * or_one(_length(x)), new_x)
            failure = first_of(failure_if(bends_down, Failure.NO_MINIMUM), failure)

        # A residual that has hardly changed would give the same direction again (Jiránek et al., 2008).
        direction = residual / or_one(new_left)
        if not is_definite:
            direction = ops.where(ops.abs(move) > 0.01 * left, direction, q)
        row = ops.reshape((count - first) % memory, (1, 1))
        ps, qs = ops.scatter_update(ps, row, p[None]), ops.scatter_update(qs, row, q[None])
        return count + 1, failure, new_left, idle, mark, gain, new_x, residual, direction, ps, qs

    zero, left = ops.zeros_like(first), _length(residual)
    kept = ops.zeros((memory, ops.shape(x)[0]), dtype_of(x))
    vectors = x, residual, residual / or_one(left), kept, kept
    count, failure, left, _, _, gain, x, residual, *_ = ops.while_loop(
        goes_on, advance, (first, zero, left, zero, left, gain, *vectors)
    )
    is_lost = failure_if(~ops.isfinite(left), Failure.NOT_FINITE)
    return (
        x,
        residual,
        count,
        gain,
        first_of(is_lost, failure, failure_if(left > goal, Failure.UNFINISHED)),
    )


def _length(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(x * x))
