"""Fills the entries of a Jacobian that automatic differentiation leaves as NaN, though they exist.

The chain rule gives NaN where an infinite slope meets a zero, as in (t/k)ⁿ at t = 0 with n < 1. The
residual is smooth in the unknowns all the same, so differences find its slope.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import numpy as np


@dataclasses.dataclass
class Gaps:
    """Fills the gaps in the Jacobian at one point.

    Attributes:
        slopes: Gives the residuals' difference quotients for an unknown, over so many short steps.
            With `None`, no gap is filled.
        first: The row and the column of the first entry that stays not finite.
    """

    slopes: Callable[[int, int], np.ndarray] | None
    first: tuple[int, int] | None = None
    _columns: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def filled(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        start = 0
        for block in blocks:
            yield block if self.first or np.isfinite(block).all() else self._fill(block, start)
            start += len(block)

    def _fill(self, block: np.ndarray, start: int) -> np.ndarray:
        block = np.array(block, np.float64)
        for column in map(int, np.flatnonzero(~np.isfinite(block).all(axis=0))):
            rows = np.flatnonzero(~np.isfinite(block[:, column]))
            if self.slopes is not None:
                if column not in self._columns:
                    self._columns[column] = _limit(self.slopes(column, 1), self.slopes(column, 2))
                block[rows, column] = self._columns[column][start + rows]
            if (left := rows[~np.isfinite(block[rows, column])]).size:
                self.first = start + int(left[0]), column
                break
        return block


def _limit(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Extrapolates to a step of 0. A quotient that keeps changing, as that of √x does, has no limit."""
    return np.where(abs(near - far) <= 0.05 * abs(near), 2 * near - far, np.nan)
