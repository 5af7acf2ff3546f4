"""Stacks of small matrices, factorized by QR or by eigenvalues. The engines' LU and Cholesky may raise."""

import abc

import numpy as np
from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of
from multigrad.ops.common import largest
from multigrad.ops.solving.failures import Failure, failure_if, first_of
from multigrad.ops.solving.krylov import Solved
from multigrad.ops.solving.vectors import epsilon_of, or_one


class Blocks(abc.ABC):
    """A block-diagonal matrix, given as a tensor of shape (count, width, width).

    Attributes:
        is_lost: For each column, whether it makes its block singular. `None` if no solve depends on that.
    """

    is_lost: Tensor | None = None

    def __init__(self, blocks: Tensor) -> None:
        self._blocks, self._width = blocks, blocks.shape[-1]
        self._identity = cast(np.eye(self._width), dtype_of(blocks))
        is_sound = ops.all(ops.isfinite(blocks), (1, 2), keepdims=True)
        failure = self._factorize(ops.where(is_sound, blocks, ops.zeros_like(blocks)))
        self._failure = first_of(failure_if(~ops.all(is_sound), Failure.NOT_FINITE), failure)

    def times(self, v: Tensor) -> Tensor:
        terms = self._blocks * ops.reshape(v, (-1, 1, self._width))
        return ops.reshape(ops.sum(terms, 2), ops.shape(v))

    def solve(self, b: Tensor) -> Solved:
        x = ops.reshape(self._solve(ops.reshape(b, (-1, self._width, 1))), ops.shape(b))
        gain = largest(x) / or_one(largest(b))
        return Solved(x, self._failure, ops.zeros_like(self._failure), gain)

    @abc.abstractmethod
    def _factorize(self, blocks: Tensor) -> Tensor:
        """Factorizes the blocks, and returns a `Failure` code."""

    @abc.abstractmethod
    def _solve(self, columns: Tensor) -> Tensor: ...


class GeneralBlocks(Blocks):
    """Blocks that are solved by QR, after their rows are scaled alike."""

    def _factorize(self, blocks: Tensor) -> Tensor:
        self._scales = or_one(ops.max(ops.abs(blocks), 2, keepdims=True))
        blocks = blocks / self._scales
        self._q, r = ops.qr(blocks) if self._width > 1 else (ops.ones_like(blocks), blocks)
        # A column is lost if, up to rounding, it depends on the earlier ones.
        rounding = 2 * epsilon_of(r) * ops.sum(ops.abs(r), 1)
        self.is_lost = ops.sum(ops.abs(r) * self._identity, 1) <= rounding
        self._r = ops.where(self.is_lost[:, None], self._identity, r)
        return failure_if(ops.any(self.is_lost), Failure.SINGULAR)

    def _solve(self, columns: Tensor) -> Tensor:
        rotated = ops.sum(self._q * (columns / self._scales), 1)[..., None]
        return ops.solve_triangular(self._r, rotated) if self._width > 1 else rotated / self._r


class CurvatureBlocks(Blocks):
    """Hessian blocks, solved by their eigendecomposition.

    A negative eigenvalue is a failure. Its absolute value is used, so that the step still leads
    downhill.
    """

    def _factorize(self, blocks: Tensor) -> Tensor:
        diagonal = ops.sum(ops.abs(blocks) * self._identity, 2, keepdims=True)
        self._scales = ops.sqrt(or_one(diagonal))
        blocks = blocks / self._scales / ops.swapaxes(self._scales, 1, 2)
        is_scalar = self._width == 1
        values, self._vectors = (
            (blocks[:, 0], ops.ones_like(blocks)) if is_scalar else ops.eigh(blocks)
        )
        rounding = epsilon_of(values) * or_one(ops.max(ops.abs(values), 1, keepdims=True))
        self._curvatures = ops.maximum(ops.abs(values), rounding)
        return failure_if(ops.any(values <= rounding), Failure.NO_MINIMUM)

    def _solve(self, columns: Tensor) -> Tensor:
        shares = ops.sum(self._vectors * (columns / self._scales), 1) / self._curvatures
        return ops.sum(self._vectors * shares[:, None], 2, keepdims=True) / self._scales
