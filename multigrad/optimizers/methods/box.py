"""Lower and upper bounds on each entry of a vector."""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Box:
    """The lower and upper bound of each entry. A missing bound is infinite."""

    lower: np.ndarray
    upper: np.ndarray

    def clip(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.lower, self.upper).astype(x.dtype, copy=False)

    def holds_back(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Which entries lie on a bound that a descent would cross."""
        return ((x <= self.lower) & (gradient >= 0)) | ((x >= self.upper) & (gradient <= 0))

    def reaches(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """For each entry, the multiple of `direction` that takes it to its bound."""
        gaps = np.where(direction > 0, self.upper, self.lower) - x
        return np.divide(gaps, direction, out=np.full_like(gaps, np.inf), where=direction != 0)

    def move(self, x: np.ndarray, direction: np.ndarray, length: float) -> np.ndarray:
        """Moves `x` within the box. An entry that comes within rounding of its bound ends exactly on it."""
        arrives = self.reaches(x, direction) <= length * (1 + 4 * np.finfo(x.dtype).eps)
        bounds = np.where(direction > 0, self.upper, self.lower)
        return self.clip(np.where(arrives, bounds, x + length * direction).astype(x.dtype))


def inside(box: Box | None, x: np.ndarray) -> np.ndarray:
    return x if box is None else box.clip(x)


def projected(box: Box | None, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The gradient without the entries that bounds hold back. It vanishes at a minimum."""
    return gradient if box is None else np.where(box.holds_back(x, gradient), 0, gradient)
