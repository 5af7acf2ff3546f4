"""Decides when a run has met its tolerance."""

from collections.abc import Callable

import numpy as np
from multigrad.drivers.runs import Progress
from multigrad.optimizers.methods.method import Residual

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Convergence:
    """A given tolerance bounds the run's residual, and that is all.

    The default one can't be a plain bound, because any bound is met at once by a loss that is small
    enough. So a gradient must also be small beside the curvature, and an excess loss beside the first.
    """

    def __init__(self, tolerance: float | None, dtype: np.dtype, objective: Objective) -> None:
        self.is_default = tolerance is None
        self.default = 1e-9 if dtype == np.float64 else 1e-5
        self.bound = self.default if tolerance is None else tolerance
        self.objective = objective
        self.is_first = True

    def is_met(self, progress: Progress, residual_kind: Residual) -> bool:
        if self.is_default and self.is_first and residual_kind is Residual.EXCESS_LOSS:
            self.bound *= min(1, progress.residual)
        self.is_first = False
        if not self.bound or not progress.residual <= self.bound:
            return False
        if not self.is_default or progress.gradient is None or not progress.residual:
            return True
        excess = self._excess(progress.best, progress.gradient)
        if excess > 1:  # Each look costs an evaluation, so wait until another could succeed.
            self.bound = progress.residual / min(max(excess, 2), 1e3)
        return excess <= 1

    def way_down(self, progress: Progress) -> np.ndarray | None:
        """A point that is clearly lower than a supposed precision floor, if one is easy to find.

        Where entries differ in scale by many orders, the rounding in one entry's slope can hide the
        others from a search along the gradient. This moves each entry by its own curvature.
        """
        if (g := progress.gradient) is None or not g.any():
            return None
        x, clearly = progress.best, 1e-3 * abs(progress.best_loss)
        with np.errstate(all="ignore"):
            sizes = np.maximum(np.abs(x), 1)
            step = np.nan_to_num(g / self._curvature(x, g)).clip(-sizes, sizes)
            step[np.abs(step) <= 100 * np.finfo(x.dtype).eps * sizes] = 0
        for _ in range(4):
            if not g @ step > clearly:
                break
            if self.objective(point := x - step)[0] < progress.best_loss - clearly:
                return point
            step /= 4
        return None

    def _excess(self, x: np.ndarray, g: np.ndarray) -> float:
        """How many times too far away the minimum is."""
        moves = g != 0
        with np.errstate(all="ignore"):
            curvature = self._curvature(x, g)[moves]
            slopes = (np.abs(g) / np.maximum(np.abs(x), 1))[moves]
            overall = slopes.max() / curvature.max() / self.default
            # The flattest entries may lag, but not so far that they are still on their way.
            each = (slopes / curvature).max() / self.default**0.5
        return max(overall, each) if np.isfinite(overall + each) else np.inf

    def _curvature(self, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        """Of each entry, roughly, from the gradient a short way downhill."""
        shift = (np.finfo(x.dtype).eps ** (1 / 3) * np.maximum(np.abs(x), 1)).astype(x.dtype)
        return np.abs(self.objective(x - shift * np.sign(g))[1] - g) / shift
