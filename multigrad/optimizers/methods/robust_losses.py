"""Turns a robust cost, Σ f²·ρ(z) with z = |r/f|², into a plain sum of squares.

Each residual r shrinks to r·√(ρ(z)/z), whose square is its cost. That map is smooth, so
Levenberg-Marquardt takes its steps and tests its convergence just as for any other residuals.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable

import numpy as np

Terms = tuple[np.ndarray, np.ndarray, np.ndarray]
"""ρ(z)/z, ρ′(z) and ρ″(z). The first is written so that it keeps its digits near z = 0."""


def _soft_l1(z: np.ndarray) -> Terms:
    root = np.sqrt(1 + z)
    return 2 / (1 + root), 1 / root, -0.5 / root**3


def _huber(z: np.ndarray) -> Terms:
    slope = 1 / np.sqrt(np.maximum(z, 1))
    return slope * (2 - slope), slope, np.where(z > 1, -0.5 * slope**3, 0)


def _cauchy(z: np.ndarray) -> Terms:
    slope = 1 / (1 + z)
    return np.divide(np.log1p(z), z, out=np.ones_like(z), where=z > 0), slope, -(slope**2)


_LOSSES = {"soft_l1": _soft_l1, "huber": _huber, "cauchy": _cauchy}


@dataclasses.dataclass(frozen=True)
class RobustLoss:
    """One robust loss at one scale.

    Attributes:
        pairs: Returns the places of each complex residual's two parts, once the residuals are known.
    """

    terms: Callable[[np.ndarray], Terms]
    scale: float
    pairs: Callable[[], np.ndarray]

    def shrunk(self, residuals: np.ndarray) -> np.ndarray:
        z = self._squares(residuals)
        return residuals * np.where(np.isinf(z), 1, np.sqrt(self.terms(z)[0]))

    def shrunk_jacobian(
        self, blocks: Iterable[np.ndarray], residuals: np.ndarray
    ) -> list[np.ndarray]:
        """The Jacobian of `shrunk`, given the rows of the residuals' own."""
        jacobian, pairs = np.concatenate(list(blocks), dtype=np.float64), self.pairs()
        mean, slope, _ = self.terms(self._squares(residuals))
        across = np.sqrt(mean)[:, None]
        along = slope[:, None] / across
        # A complex residual shrinks by one factor along itself, and by another across.
        angle = np.arctan2(residuals[pairs[:, 1]], residuals[pairs[:, 0]])
        normal = np.stack([-np.sin(angle), np.cos(angle)], 1)[..., None]
        turning = normal * np.sum(normal * jacobian[pairs], 1, keepdims=True)
        jacobian *= along
        jacobian[pairs] += (across - along)[pairs] * turning
        return [jacobian]

    def spread(self, residuals: np.ndarray, unknowns: int) -> float:
        """What takes the place of Σr² in a covariance: Σψ²/mean(ψ′)², where ψ = ρ′(z)·r (Huber)."""
        _, slope, bend = self.terms(self._squares(residuals))
        # A fit draws one residual for each unknown to zero, where ψ′ is 1, whatever the noise.
        left = np.sum(slope + 2 * bend * (residuals / self.scale) ** 2) - unknowns
        if not left >= 1:
            return math.inf
        curvature = left / (residuals.size - unknowns)
        return float(np.sum((slope * residuals / curvature) ** 2))

    def _squares(self, residuals: np.ndarray) -> np.ndarray:
        z, pairs = (residuals / self.scale) ** 2, self.pairs()
        z[pairs] = z[pairs].sum(1, keepdims=True)
        return z


def robust_loss(loss: str, f_scale: float, pairs: Callable[[], np.ndarray]) -> RobustLoss | None:
    """Checks these arguments of `least_squares`. `None` stands for plain squares."""
    if not isinstance(loss, str) or loss not in ("linear", *_LOSSES):
        raise ValueError(
            f'`loss` must be "linear", "soft_l1", "huber" or "cauchy", not {loss!r}. For another '
            "loss, use `multigrad.minimize`."
        )
    is_number = isinstance(f_scale, numbers.Real) and not isinstance(f_scale, bool)
    if not (is_number and 0 < f_scale < math.inf):
        raise ValueError(
            f"`f_scale` must be a finite number above 0, not {f_scale!r}. Pass the size at which a "
            "residual becomes an outlier, as a float. For several sizes, divide each residual by its own."
        )
    return None if loss == "linear" else RobustLoss(_LOSSES[loss], float(f_scale), pairs)
