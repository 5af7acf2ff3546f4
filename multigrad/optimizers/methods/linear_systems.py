"""The damped linear least-squares problem at one point, in the form that suits its size.

Each form solves min ‖u + Jv‖² + Σ damping·v² for v, in float64. It first reduces u, a vector like the
residuals, to a right-hand side of its own. SciPy is imported late, as it is slow to load.
"""

import abc
from collections.abc import Callable, Iterable, Iterator

import numpy as np

Blocks = Callable[[], Iterable[np.ndarray]]
"""Gives the rows of J, a block at a time."""

KEPT_ENTRIES = 2**23  # A larger J is computed again when it is needed again.
_FEW_UNKNOWNS = 100  # Up to here, QR's twice as many digits cost next to nothing.
_EPSILON = float(np.finfo(np.float64).eps)


def form_for(rows: int, unknowns: int) -> tuple[type["System"], tuple[int, int]]:
    """The form to use, and the shape of the largest matrix that it holds."""
    if unknowns <= _FEW_UNKNOWNS:
        return Triangle, (unknowns, unknowns)
    return (Dual, (rows, unknowns)) if rows < unknowns else (Normal, (unknowns, unknowns))


class System(abc.ABC):
    """The problem for one J and r.

    Attributes:
        right_side: The residuals r, reduced.
        gradient: Jᵀr.
        squared_norms: Those of J's columns.
        least_damping: Beside `squared_norms`, the least that this form can resolve.
    """

    right_side: np.ndarray
    gradient: np.ndarray
    squared_norms: np.ndarray
    least_damping: float

    def __init__(self, blocks: Blocks, residuals: np.ndarray, unknowns: int) -> None:
        kept = list(blocks()) if residuals.size * unknowns <= KEPT_ENTRIES else None
        self.blocks: Blocks = blocks if kept is None else lambda: kept
        self.unknowns, self.is_kept = unknowns, kept is not None
        self._prepare(residuals)

    def _beside(self, u: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each block of J, with its part of u."""
        start = 0
        for block in self.blocks():
            yield np.asarray(block, np.float64), u[start : (start := start + len(block))]

    @abc.abstractmethod
    def _prepare(self, residuals: np.ndarray) -> None: ...

    @abc.abstractmethod
    def reduce(self, u: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def image(self, v: np.ndarray) -> np.ndarray:
        """Jv, reduced."""

    def along(self, v: np.ndarray, reduced: np.ndarray) -> float:
        """Jv·u, given u reduced."""
        return float(self.image(v) @ reduced)

    def squared_length(self, v: np.ndarray) -> float:
        """‖Jv‖²."""
        return float(np.sum(self.image(v) ** 2))

    @abc.abstractmethod
    def solver(self, damping: np.ndarray, free: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Maps a reduced u to the free entries of v. The others stay zero."""


class Triangle(System):
    """J = QR, block by block. Unlike JᵀJ, R does not square the condition number."""

    least_damping = (4 * _EPSILON) ** 2

    def _prepare(self, residuals: np.ndarray) -> None:
        self.r, self.right_side = self._factor(residuals)
        self.gradient, self.squared_norms = self.right_side @ self.r, np.sum(self.r**2, axis=0)

    def _factor(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from scipy import linalg

        both = np.zeros((0, self.unknowns + 1))
        for block, part in self._beside(u):
            stacked = np.concatenate([both, np.column_stack([block, part])])
            both = linalg.qr(stacked, mode="raw", check_finite=False)[1][: self.unknowns]
        return both[:, :-1], both[:, -1]

    def reduce(self, u: np.ndarray) -> np.ndarray:
        return self._factor(u)[1]

    def image(self, v: np.ndarray) -> np.ndarray:
        return self.r @ v

    def solver(self, damping: np.ndarray, free: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        from scipy import linalg

        stacked = np.concatenate([self.r[:, free], np.diag(np.sqrt(damping[free]))])
        q, r = linalg.qr(stacked, mode="economic", check_finite=False)
        return lambda u: -linalg.solve_triangular(r, u @ q[: len(u)], check_finite=False)

    def inverse_normal(self, rounding: float) -> np.ndarray | None:
        """(JᵀJ)⁻¹, or `None` if J is rank-deficient, given that its entries are good to `rounding`."""
        from scipy import linalg

        norms = np.sqrt(self.squared_norms)
        if len(self.r) < self.unknowns or not (np.isfinite(norms) & (norms > 0)).all():
            return None
        _, values, vectors = linalg.svd(self.r / norms)
        if values[-1] <= rounding * self.unknowns**0.5 * values[0]:
            return None
        root = vectors / values[:, None] / norms
        return root.T @ root


class Normal(System):
    """JᵀJ, summed block by block."""

    least_damping = 4 * _EPSILON

    def _prepare(self, residuals: np.ndarray) -> None:
        self.matrix = np.zeros((self.unknowns, self.unknowns))
        self.gradient = self.right_side = np.zeros(self.unknowns)
        for block, part in self._beside(residuals):
            self.matrix += block.T @ block
            self.gradient += part @ block
        self.squared_norms = self.matrix.diagonal()

    def reduce(self, u: np.ndarray) -> np.ndarray:
        return np.sum([part @ block for block, part in self._beside(u)], axis=0)

    def image(self, v: np.ndarray) -> np.ndarray:
        return self.matrix @ v

    def along(self, v: np.ndarray, reduced: np.ndarray) -> float:
        return float(v @ reduced)

    def squared_length(self, v: np.ndarray) -> float:
        return float(v @ self.image(v))

    def solver(self, damping: np.ndarray, free: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        matrix = self.matrix.copy() if free.all() else self.matrix[np.ix_(free, free)]
        solve = _cholesky_solver(matrix, damping[free])
        return lambda u: -solve(u[free])


class Dual(System):
    """JJᵀ, which is the smaller one if there are fewer residuals than unknowns."""

    least_damping = 4 * _EPSILON

    def _prepare(self, residuals: np.ndarray) -> None:
        self.j, self.is_kept = np.concatenate(list(self.blocks()), dtype=np.float64), True
        self.right_side, self.gradient = residuals, residuals @ self.j
        self.squared_norms = np.einsum("ij,ij->j", self.j, self.j)

    def reduce(self, u: np.ndarray) -> np.ndarray:
        return u

    def image(self, v: np.ndarray) -> np.ndarray:
        return self.j @ v

    def solver(self, damping: np.ndarray, free: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        root = np.sqrt(damping[free])
        scaled = self.j[:, free] / root
        solve = _cholesky_solver(scaled @ scaled.T, 1.0)
        return lambda u: -(solve(u) @ scaled) / root


def _cholesky_solver(
    matrix: np.ndarray, diagonal: np.ndarray | float
) -> Callable[[np.ndarray], np.ndarray]:
    """Solves with the sum of the two, overwriting the matrix. Gives NaN if rounding has made it singular."""
    from scipy import linalg

    matrix.flat[:: len(matrix) + 1] += diagonal
    try:
        lower = np.linalg.cholesky(matrix)  # SciPy's own BLAS threads would fight with NumPy's.
    except np.linalg.LinAlgError:
        return lambda u: np.full_like(u, np.nan)
    return lambda u: linalg.cho_solve((lower.T, False), u, check_finite=False)
