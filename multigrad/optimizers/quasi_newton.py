"""Three models of the inverse Hessian H, on one line search."""

import math
from typing import Any

import keras
import numpy as np
from multigrad.optimizers.line_search import LineSearchMethod
from multigrad.optimizers.method import MAX_MATRIX_BYTES, Fields, State


@keras.saving.register_keras_serializable("multigrad")
class LBFGS(LineSearchMethod):
    """Limited-memory BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994).

    With the last steps and gradient changes as the rows of S and Y, R the upper triangle of SYᵀ, D its
    diagonal, γ = s·y / y·y and u = R⁻¹Sg:

        Hg = γg + SᵀR⁻ᵀ((D + γYYᵀ)u − γYg) − γYᵀu

    An iteration reads the history twice, and costs O(memory·n).

    Args:
        memory: How many steps to remember.
        **kwargs: `learning_rate` scales the first trial of each search. Clipping, decay, averaging
            and accumulation are refused.

    Example:
        >>> result = mg.minimize(lambda x: ops.sum((x - 3) ** 2), ops.zeros(2), mg.optimizers.LBFGS())
        >>> result.x.round(4).tolist()
        [3.0, 3.0]
    """

    def __init__(self, memory: int = 20, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.memory = self._require_count("memory", memory)

    def _curvature(self, x: np.ndarray) -> State:
        m = self.memory
        shapes = {
            "history": (m, 2, x.size),  # A ring of pairs (s, y).
            "projections": (m, 2),  # history · gradient
            "inverse_r": (m, m),
            "yy": (m, m),
            "sy": (m,),
        }
        return {name: np.zeros(shape, x.dtype) for name, shape in shapes.items()}

    def _forget(self, now: Fields) -> None:
        now.history = now.projections = now.inverse_r = now.yy = now.sy = 0

    def _learn(
        self, now: Fields, s: np.ndarray, y: np.ndarray, g: np.ndarray, length: float
    ) -> None:
        slot, inverse_r = now.pairs % self.memory, now.inverse_r
        now.history[slot, 0], now.history[slot, 1] = s, y
        # Products with y are differences of products with gradients, which saves a pass.
        projections = self._project(now, g)
        with_y = projections - now.projections
        with_y[slot] = s @ y, y @ y
        now.projections = projections
        now.sy[slot] = sy = with_y[slot, 0]
        now.yy[slot] = now.yy[:, slot] = with_y[:, 1]
        inverse_r[slot] = inverse_r[:, slot] = 0  # What remains is the inverse without that pair.
        inverse_r[:, slot] = inverse_r @ with_y[:, 0] / -sy
        inverse_r[slot, slot] = 1 / sy

    def _direction(self, now: Fields, just_learned: bool) -> np.ndarray:
        if not just_learned:
            now.projections = self._project(now, now.gradient)
        newest = (now.pairs - 1) % self.memory
        gamma = now.sy[newest] / now.yy[newest, newest]
        sg, yg = now.projections.T
        u = now.inverse_r @ sg
        weights = np.empty_like(now.projections)
        weights[:, 0] = (gamma * (yg - now.yy @ u) - now.sy * u) @ now.inverse_r
        weights[:, 1] = gamma * u
        direction = weights.ravel() @ now.history.reshape(2 * self.memory, -1)
        direction -= gamma * now.gradient
        return direction

    def _project(self, now: Fields, vector: np.ndarray) -> np.ndarray:
        return (now.history.reshape(2 * self.memory, -1) @ vector).reshape(-1, 2)


@keras.saving.register_keras_serializable("multigrad")
class BFGS(LineSearchMethod):
    """BFGS with a dense H. With v = s/(y·s) − Hy/(y·Hy), and φ = τ = 1:

        H ← (H − Hy(Hy)ᵀ/(y·Hy) + φ(y·Hy)vvᵀ)/τ + ssᵀ/(y·s)

    Args:
        max_matrix_bytes: A larger H is refused.
        **kwargs: As for `LBFGS`.
    """

    def __init__(self, *, max_matrix_bytes: int = MAX_MATRIX_BYTES, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_matrix_bytes = self._require_above("max_matrix_bytes", max_matrix_bytes, 0)

    def _curvature(self, x: np.ndarray) -> State:
        return {"H": self._identity(x, int(self.max_matrix_bytes), "LBFGS")}

    def _forget(self, now: Fields) -> None:
        now.H = 0
        np.fill_diagonal(now.H, 1)

    def _direction(self, now: Fields, just_learned: bool) -> np.ndarray:
        return -(now.H @ now.gradient)

    def _learn(
        self, now: Fields, s: np.ndarray, y: np.ndarray, g: np.ndarray, length: float
    ) -> None:
        sy = float(s @ y)
        if not now.pairs:
            now.H *= sy / float(y @ y)
        hy = now.H @ y
        if not (yhy := float(y @ hy)) > 0:  # Rounding has spoiled H.
            return
        phi = tau = 1.0
        if now.pairs:  # Only then was the step along −Hg.
            phi, tau = self._scaling(-length * float(s @ now.gradient) / sy, yhy / sy, s.size)
        vectors = np.stack([hy, s / sy - hy / yhy, s])
        weighted = vectors.T * np.array([-1 / yhy / tau, phi * yhy / tau, 1 / sy], s.dtype)
        for start in range(0, s.size, 64):  # Blocks that stay in the cache, with no second matrix.
            block = now.H[start : start + 64]
            block *= 1 / tau
            block += weighted[start : start + 64] @ vectors

    def _scaling(self, b: float, h: float, n: int) -> tuple[float, float]:
        """Returns (φ, τ), given b = s·H⁻¹s / y·s and h = y·Hy / y·s."""
        return 1.0, 1.0


@keras.saving.register_keras_serializable("multigrad")
class SSBroyden(BFGS):
    """Al-Baali's self-scaled Broyden method: the update of `BFGS`, with φ and τ chosen at each step.

    It often ends far lower than BFGS on physics-informed networks (Urbán et al., arXiv 2405.04230).
    Its arguments are those of `BFGS`.
    """

    def _scaling(self, b: float, h: float, n: int) -> tuple[float, float]:
        a = b * h - 1
        # Near 0, all updates agree. Far above, the scaling can leave H almost singular.
        if n == 1 or not 1e-12 < a < 100:
            return 1.0, 1.0
        rho = min(1, h * (1 - math.sqrt(a / (1 + a))))
        if rho <= 0:
            return 1.0, 1.0
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = max(1 + a * theta, rho)
        q, p = sigma ** (1 / (1 - n)), min(1, 1 / b)
        return (1 - theta) / sigma, min(p * q, sigma) if theta <= 0 else p * min(q, 1 / theta)
