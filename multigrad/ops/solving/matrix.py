"""The one linear solver: a Jacobian that is known by its products, and systems with it."""

import contextlib
import functools
import math
from collections.abc import Callable

import numpy as np
from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of
from multigrad.ops.solving.blocks import CurvatureBlocks, GeneralBlocks
from multigrad.ops.solving.krylov import Product, Solved, krylov
from multigrad.ops.solving.vectors import epsilon_of, generic_like, size_of
from multigrad.transforms.forward import before_forward_mode, pushforward
from multigrad.transforms.mapping import vmap
from multigrad.transforms.reverse import for_gradients, linearize

_SMALL = 32  # Up to this many unknowns, the whole matrix is factorized.
_SHORT_ROW = 8  # Independent rows of up to this many unknowns are factorized one by one.


class Jacobian:
    """The Jacobian of `f` at `z`, or its transpose.

    Small systems are factorized, which is quicker than iterating and needs no scaling.
    So are those that fall apart into small ones, as in a batch. All others are never formed.

    Args:
        is_definite: Whether a solve must fail if the matrix is not positive definite.
        times: The product with the Jacobian, if `f` is linear. Then no forward mode is needed.
        had_own_rows: `has_own_rows` at an earlier point. Rows that were coupled there are not tried again.

    Attributes:
        value: `f(z)`.
        has_own_rows: Whether the rows of z are independent systems.
        pull: The product with the transposed Jacobian of `f`.
        times: The product with this matrix.
    """

    def __init__(
        self,
        f: Callable[[Tensor], Tensor],
        z: Tensor,
        *,
        is_transposed: bool = False,
        is_symmetric: bool = False,
        is_definite: bool = False,
        times: Product | None = None,
        had_own_rows: Tensor | None = None,
    ) -> None:
        size = size_of(z)
        self._is_small = size is not None and size <= _SMALL
        self._krylov = functools.partial(krylov, is_symmetric=is_symmetric, is_definite=is_definite)
        must_push = not (is_transposed or is_symmetric or self._is_small or times)
        errors: list[Exception] = []
        with before_forward_mode(errors) if must_push else contextlib.nullcontext():
            self.value, pull = linearize(f, [z])
        self.pull: Product = for_gradients(lambda u: pull(u)[0])
        self.times = self.pull if is_transposed else times or self.pull
        if must_push:
            self.times = pushforward(self.value, lambda u: pull(u)[0], errors)

        row = z.shape[1:]
        is_short = all(isinstance(n, int) for n in row) and 0 < math.prod(row) <= _SHORT_ROW
        self._row = math.prod(row) if is_short else 1
        if had_own_rows is None or self._is_small:
            blocks, self.has_own_rows = self._diagonal_blocks(z)
        else:
            none = ops.reshape(ops.zeros_like(z), (-1, 1, self._row)) * ops.zeros(
                (self._row, 1), dtype_of(z)
            )
            blocks, self.has_own_rows = ops.cond(
                had_own_rows, lambda: self._diagonal_blocks(z), lambda: (none, had_own_rows)
            )
        factorize = CurvatureBlocks if is_definite else GeneralBlocks
        self._blocks = factorize(ops.swapaxes(blocks, 1, 2) if is_transposed else blocks)
        if self._is_small and not is_transposed:
            self.times = self._blocks.times

    def _diagonal_blocks(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the diagonal blocks, and whether the rows of z are independent.

        One pull gives a row of every block. A pull of a generic vector shows any entries outside them.
        """
        dtype, shape = dtype_of(z), ops.shape(z)
        width = math.prod(shape) if self._is_small else self._row
        in_rows = ops.reshape(z, (-1, width))
        units = cast(np.eye(width)[:, None], dtype) + ops.zeros_like(in_rows)
        units = ops.reshape(units, (width, *shape))
        pulled = vmap(self.pull)(units) if width > 1 else self.pull(units[0])
        blocks = ops.swapaxes(ops.reshape(pulled, (width, -1, width)), 0, 1)
        if self._is_small:
            rows = np.arange(width) // self._row
            stray = blocks * cast(rows[:, None] != rows, dtype)
            return blocks, ops.all(ops.equal(stray, 0))
        generic = generic_like(z)
        terms = ops.reshape(generic, (-1, width, 1)) * blocks
        stray = ops.reshape(self.pull(generic), (-1, width)) - ops.sum(terms, 1)
        return blocks, ~ops.any(ops.abs(stray) > 64 * epsilon_of(z) * ops.sum(ops.abs(terms), 1))

    def solve(self, b: Tensor, share: Tensor | float, budget: Tensor) -> Solved:
        """Solves a system with this matrix. Iterating stops at a residual of `share` of b, or at `budget`."""
        if self._is_small:
            return self._by_blocks(b)
        budget = budget * ops.cast(~self.has_own_rows, "int32")  # A map may run both branches.
        return Solved(
            *ops.cond(
                self.has_own_rows,
                lambda: tuple(self._by_blocks(b)),
                lambda: tuple(self._krylov(self.times, b, share, budget)),
            )
        )

    def _by_blocks(self, b: Tensor) -> Solved:
        """Solves by the factorized blocks. Only the singular systems get NaN."""
        solved = self._blocks.solve(b)
        if (is_lost := self._blocks.is_lost) is None:
            return solved
        lost = self.largest_in_system(ops.reshape(ops.cast(is_lost, dtype_of(b)), ops.shape(b)))
        return solved._replace(x=ops.where(lost > 0, solved.x + math.nan, solved.x))

    def sum_in_system(self, x: Tensor) -> Tensor:
        """For each entry, the sum of those that it is solved with: its own row's, if rows are independent."""
        return self._in_system(ops.sum, x)

    def largest_in_system(self, x: Tensor) -> Tensor:
        return self._in_system(ops.max, ops.abs(x))

    def _in_system(self, reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
        rows = ops.reshape(x, (-1, self._row))
        own = ops.broadcast_to(reduce(rows, 1, keepdims=True), ops.shape(rows))
        return ops.where(self.has_own_rows, ops.reshape(own, ops.shape(x)), reduce(x))
