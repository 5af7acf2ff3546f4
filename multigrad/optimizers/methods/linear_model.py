"""What Levenberg-Marquardt can tell from the Jacobian at one point, with no further evaluation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from multigrad.optimizers.methods.box import Box, inside
from multigrad.optimizers.methods.linear_systems import System, Triangle

ROUNDING = 10  # In epsilons: the relative error that a computed value may have.
_MOST_PASSES = 10  # Of pinning entries to the bounds that they would cross.

Solver = Callable[[np.ndarray], np.ndarray]


class Evaluated(NamedTuple):
    """A point and its loss. A robust loss shrinks the problem's `raw` residuals to `residuals`."""

    x: np.ndarray
    raw: np.ndarray
    residuals: np.ndarray
    loss: float


class LinearModel(NamedTuple):
    """A point, with the linear model around it. The gradient and the columns include the ridge.

    Attributes:
        is_free: False where a bound holds an entry back.
        gap: The row and column of an entry of the Jacobian that is not finite.
    """

    x: np.ndarray
    raw: np.ndarray
    residuals: np.ndarray
    loss: float
    system: System
    gradient: np.ndarray
    squared_norms: np.ndarray
    is_free: np.ndarray
    gap: tuple[int, int] | None
    ridge: np.ndarray | float
    epsilon: float

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.gradient + self.squared_norms).all())

    def damped_step(self, damping: np.ndarray, box: Box | None) -> tuple[np.ndarray, Solver]:
        """Solves for a step within the box.

        An entry that would cross a bound stops on it, and the others are solved for again.
        """
        x, free, pinned = self.x, self.is_free, np.zeros_like(damping)
        v, solve = self.solve(damping, free, pinned)
        for _ in range(_MOST_PASSES if box else 0):
            allowed = inside(box, x + v)
            crosses = free & (allowed != x + v) & np.isfinite(v)
            if not crosses.any():
                break
            free, pinned = free & ~crosses, np.where(crosses, allowed - x, pinned)
            v, solve = self.solve(damping, free, pinned)
        return v if box is None else box.clip(x + v) - x, solve

    def solve(
        self, damping: np.ndarray, free: np.ndarray, pinned: np.ndarray
    ) -> tuple[np.ndarray, Solver]:
        """The step, and the solver for other right sides. A ridge is damping about another center."""
        system, total = self.system, damping + self.ridge
        solve_free = system.solver(total, free) if free.any() else lambda _: np.zeros(0)

        def solve(right_side: np.ndarray) -> np.ndarray:
            v = np.zeros_like(total)
            v[free] = solve_free(right_side)
            return v

        center = np.where(free, -self.ridge * self.x / total, pinned)
        return center + solve(system.right_side + system.image(center)), solve

    def promise(self, v: np.ndarray) -> float:
        """How much the loss should fall."""
        return -float(
            self.gradient @ v + self.system.squared_length(v) + np.sum(self.ridge * v * v)
        )

    def least_damping(self) -> float:
        return max(self.system.least_damping, (4 * self.epsilon) ** 2)

    def squared_noise(self) -> float:
        """How far rounding may move the residuals, all together. It grows with the terms in them."""
        errors = ROUNDING * self.epsilon * self.x.astype(np.float64)
        return float(self.squared_norms @ errors**2)

    def least_effect(self) -> np.ndarray:
        """The squared norm below which a column means nothing, even if its unknown doubles."""
        return self.epsilon * self.loss / self._squared_sizes()

    def is_blind(self) -> bool:
        """Whether a loss remains, and J misses some direction, which may hide a saddle or a plateau.

        Among a network's many weights it always does, so only few unknowns count.
        """
        if not isinstance(self.system, Triangle) or self.loss <= self.squared_noise():
            return False
        is_idle = self.squared_norms <= self.least_effect()
        return bool(is_idle.any()) or self.system.inverse_normal(ROUNDING * self.epsilon) is None

    def relative_metric(self) -> np.ndarray:
        """Squared norms by which doubling any unknown counts as much as doubling the strongest."""
        return np.max(self.squared_norms * self.x * self.x) / self._squared_sizes()

    def _squared_sizes(self) -> np.ndarray:
        return np.maximum(abs(self.x), 1, dtype=np.float64) ** 2

    def single_steps(
        self, squared_norms: np.ndarray, box: Box | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each entry, the best move if the others stay, and how much that should lower the loss."""
        slopes = self.gradient / 2
        moves = -slopes / np.where(squared_norms > 0, squared_norms, 1)
        if box is not None:
            moves = np.clip(moves, box.lower - self.x, box.upper - self.x)
        return moves, -moves * (2 * slopes + squared_norms * moves)

    def suspects(self, squared_norms: np.ndarray, box: Box | None) -> list[tuple[int, float]]:
        """Each entry that alone should lower the loss clearly, with its move. The best comes first."""
        moves, gains = self.single_steps(squared_norms, box)
        count = np.count_nonzero(gains > self.epsilon**0.5 * self.loss)
        return [(int(entry), moves[entry]) for entry in np.argsort(-gains)[:count]]
