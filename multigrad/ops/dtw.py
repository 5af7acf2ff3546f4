"""Soft dynamic time warping.

Cell (i, j) depends only on the two anti-diagonals before its own, so tables are kept skewed, as
[i + j, i, batch], and each step of a sweep handles a whole anti-diagonal.
"""

import functools
from collections.abc import Iterator
from typing import Any

from keras import ops
from multigrad.core.declaration import save
from multigrad.core.op import op
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import may_equal
from multigrad.ops.common import constant, require, require_floats, require_positive, widened

_FEATURES_AT_ONCE = 8  # Bounds the memory of the differences.
_FAR = 1e30  # The cost outside the table. Infinity would give NaN when subtracted from itself.
_FLOOR = -50.0  # A lower exponent no longer counts, and exp is slow on the way to underflow.


@op(name="multigrad.soft_dtw", linear=True)
def soft_dtw(a: Tensor, b: Tensor, *, gamma: float = 1.0) -> Tensor:
    """The soft-DTW discrepancy of Cuturi and Blondel (2017), one value per pair of series.

        R[i, j] = ‖aᵢ − bⱼ‖² − γ·log Σ exp(−R[p]/γ),  over p = (i−1, j−1), (i−1, j), (i, j−1)

    `a` is (batch, n, features) and `b` is (batch, m, features). n and m may differ, and must be known
    when tracing. The result is R[n, m], in at least float32.

    Examples:
        >>> series = np.float32([[[0], [1]]])
        >>> round(float(mg.ops.soft_dtw(series, series)[0]), 4)
        -0.5514
    """
    require_floats("soft_dtw", a=a, b=b)
    require_positive("soft_dtw", gamma=gamma)
    shapes = tuple(a.shape), tuple(b.shape)
    fits = all(len(shape) == 3 and isinstance(shape[1], int) and shape[1] > 0 for shape in shapes)
    fits = fits and may_equal(shapes[0][::2], shapes[1][::2])
    require(
        fits,
        "soft_dtw",
        f"needs (batch, n, features) and (batch, m, features), with n and m known, not {shapes}. In an "
        "export, give every size in `input_signature`",
    )
    a, b = widened(a, b)
    costs = functools.reduce(ops.add, (ops.sum(gap * gap, 3) for gap in _gaps(a, b)))
    costs, softness = _skew(costs), constant(gamma, a)
    floor = constant(_FLOOR, a)
    edge = ops.zeros_like(costs[0, :1]) + _FAR

    # The carry holds what the next cell sees diagonally behind it, the last anti-diagonal, and the
    # share that each of its cells took from its three sources.
    def advance(carry: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
        above = ops.concatenate([edge, carry[1, :-1]])[None]
        sources = ops.concatenate([carry[:2], above])
        least = ops.stop_gradient(ops.minimum(ops.minimum(sources[:1], sources[1:2]), sources[2:]))
        near = ops.exp(ops.maximum((least - sources) / softness, floor))
        total = near[:1] + near[1:2] + near[2:]
        carry = ops.concatenate([above, cost + least - softness * ops.log(total), near / total])
        return carry, carry

    far = ops.zeros_like(costs[0]) + _FAR
    start = ops.stack([ops.concatenate([0 * edge, far[1:]]), *[far] * 4])
    with plugin().setting("reused loops"):
        last, steps = ops.scan(advance, start, costs)
    return save(last[1, -1], shares=steps[:, 2:])


@soft_dtw.backward
def _pull_back(dy: Tensor, a: Tensor, b: Tensor, shares: Tensor) -> Any:
    """Sends dy back from the last cell. Each cell passes what it gets to its sources, by their shares."""
    a, b = widened(a, b)
    zero = ops.zeros_like(dy)[None]

    # The carry holds this anti-diagonal's flow, and what the previous one passed diagonally.
    def retreat(carry: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        parts = carry[0] * share  # Diagonally, to the left, and up.
        upward = ops.concatenate([(parts[2] + carry[1])[1:], zero])
        return ops.stack([upward + parts[1], parts[0]]), carry

    start = ops.concatenate([ops.zeros_like(shares[0, 0, 1:]), dy[None]])
    with plugin().setting("reused loops"):
        _, flows = ops.scan(
            retreat, ops.stack([start, ops.zeros_like(start)]), shares, reverse=True
        )
    alignment = _unskew(flows[:, 0], b.shape[1])
    das, dbs = [], []
    for gap in _gaps(a, b):
        pull = alignment[..., None] * gap
        das.append(ops.sum(pull, 2))
        dbs.append(ops.sum(pull, 1))
    return 2 * ops.concatenate(das, 2), -2 * ops.concatenate(dbs, 2)


@soft_dtw.jvp
def _(dx: Any, a: Tensor, b: Tensor, shares: Tensor) -> Tensor:
    """Each pair has one output, so one backward sweep serves. XLA could not transpose the sweep."""
    gradients = _pull_back(ops.ones_like(shares[0, 0, 0]), a, b, shares)
    return sum(
        ops.sum(g * ops.cast(d, g.dtype), (1, 2)) for g, d in zip(gradients, dx, strict=True)
    )


def _gaps(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """aᵢ − bⱼ, a few features at a time. A matrix product would lose a small gap between large values."""
    count = a.shape[2]
    if not isinstance(count, int) or count <= _FEATURES_AT_ONCE:
        yield a[:, :, None] - b[:, None]
        return
    for start in range(0, count, _FEATURES_AT_ONCE):
        features = slice(start, start + _FEATURES_AT_ONCE)
        yield a[:, :, None, features] - b[:, None, :, features]


def _skew(table: Tensor) -> Tensor:
    """Turns [batch, i, j] into [i + j, i, batch], by reading padded rows with a stride one shorter."""
    (_, n, m), batch = table.shape, ops.shape(table)[0]
    padded = ops.pad(
        ops.transpose(table, (1, 2, 0)), [(0, 0), (0, n), (0, 0)], constant_values=_FAR
    )
    flat = ops.reshape(padded, (n * (m + n), batch))[: n * (m + n - 1)]
    return ops.swapaxes(ops.reshape(flat, (n, m + n - 1, batch)), 0, 1)


def _unskew(table: Tensor, m: int) -> Tensor:
    n, batch = table.shape[1], ops.shape(table)[2]
    flat = ops.pad(
        ops.reshape(ops.swapaxes(table, 0, 1), (n * (m + n - 1), batch)), [(0, n), (0, 0)]
    )
    return ops.transpose(ops.reshape(flat, (n, m + n, batch))[:, :m], (2, 0, 1))
