"""Decides when a run has converged or failed. No other module declares a success.

A run succeeds in one of two ways: it meets its tolerance, or it reaches the precision floor, where
its dtype can resolve no lower point. A method can be wrong about either, since it sees only its own
steps. So `Convergence` spends a few evaluations of its own to check the claim.
"""

from typing import NamedTuple

import numpy as np
from multigrad.drivers.objective import Objective
from multigrad.optimizers.methods.box import inside, projected
from multigrad.optimizers.methods.gauss_newton import Descent
from multigrad.optimizers.methods.method import Residual, Status
from multigrad.optimizers.result import FAILURE, SUCCESS


class Verdict(NamedTuple):
    """Why a run ends, as a `Result` reports it."""

    status: int
    message: str


class Progress(NamedTuple):
    """Where a gradient method stands after an evaluation."""

    best: np.ndarray
    best_loss: float
    stepped: bool
    residual: float  # What the tolerance bounds.
    status: int
    gradient: np.ndarray | None  # At `best`, if the residual is its largest free entry.


class Convergence:
    """Judges a gradient method. A given tolerance bounds the method's residual, and that is all.

    The default one can't be a plain bound, because any bound is met at once by a loss that is small
    enough. So a gradient must also be small beside the curvature, and an excess loss beside the first.
    """

    def __init__(
        self, objective: Objective, tolerance: float | None, kind: Residual, failure_reason: str
    ) -> None:
        self.objective, self.box = objective, objective.box
        self.kind, self.failure_reason = kind, failure_reason
        self.is_default, self.is_first = tolerance is None, True
        self.default = 1e-9 if objective.start.dtype == np.float64 else 1e-5
        self.bound = self.default if tolerance is None else tolerance

    def judge(self, progress: Progress) -> Verdict | None:
        """`None` means that the run goes on."""
        if progress.status == Status.FAILED:
            return Verdict(FAILURE, self.failure_reason)
        if self._is_met(progress):
            return _within(self.kind, progress.residual, self.bound)
        return _at_floor(progress.best) if progress.status == Status.PRECISION_FLOOR else None

    def _is_met(self, progress: Progress) -> bool:
        if self.is_default and self.is_first and self.kind is Residual.EXCESS_LOSS:
            self.bound *= min(1, progress.residual)
        self.is_first = False
        if not self.bound or not progress.residual <= self.bound:
            return False
        if not self.is_default or progress.gradient is None or not progress.residual:
            return True
        excess = self._excess(progress.best, projected(self.box, progress.best, progress.gradient))
        if excess > 1:  # Each look costs an evaluation, so wait until another could succeed.
            self.bound = progress.residual / min(max(excess, 2), 1e3)
        return excess <= 1

    def way_off_floor(self, progress: Progress) -> np.ndarray | None:
        """A point that is clearly lower than a supposed precision floor, if one is easy to find.

        A search along the gradient also fails where the rounding in one steep entry hides the others,
        or where it crosses a kink. So this moves each entry by its own curvature, and then follows
        the kink, whose direction is the shortest blend of the gradients on its two sides.
        """
        if progress.status != Status.PRECISION_FLOOR or progress.gradient is None:
            return None
        if not (g := projected(self.box, progress.best, progress.gradient)).any():
            return None
        x, clearly = progress.best, 1e-3 * abs(progress.best_loss)
        sizes = np.maximum(np.abs(x), 1)
        with np.errstate(all="ignore"):
            change, curvature = self._look_downhill(x, g)
            by_entry = np.nan_to_num(g / curvature).clip(-sizes, sizes)
            by_entry[np.abs(by_entry) <= 100 * np.finfo(x.dtype).eps * sizes] = 0
            blend = g + np.clip(-(g @ change) / (change @ change), 0, 1) * change
            along_kink = np.nan_to_num(blend * (sizes.max() / np.abs(blend).max()))
        # Beside a smooth minimum, g is tiny.
        is_kink = np.abs(change).max() < 100 * np.abs(g).max()
        for step in (by_entry, along_kink) if is_kink else (by_entry,):
            for _ in range(4):
                if not g @ step > clearly:
                    break
                point = inside(self.box, x - step)
                if self.objective(point)[0] < progress.best_loss - clearly:
                    return point
                step /= 4
        return None

    def _excess(self, x: np.ndarray, g: np.ndarray) -> float:
        """How many times too far away the minimum is."""
        moves = g != 0
        with np.errstate(all="ignore"):
            curvature = self._look_downhill(x, g)[1][moves]
            slopes = (np.abs(g) / np.maximum(np.abs(x), 1))[moves]
            overall = slopes.max() / curvature.max() / self.default
            # The flattest entries may lag, but not so far that they are still on their way.
            each = (slopes / curvature).max() / self.default**0.5
        return max(overall, each) if np.isfinite(overall + each) else np.inf

    def _look_downhill(self, x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How the gradient changes over a short way, and from that each entry's rough curvature."""
        shift = (np.finfo(x.dtype).eps ** (1 / 3) * np.maximum(np.abs(x), 1)).astype(x.dtype)
        if self.box is not None:
            shift *= np.minimum(1, self.box.reaches(x, -shift * np.sign(g)))
        change = self.objective(inside(self.box, x - shift * np.sign(g)))[1] - g
        if self.box is not None:
            change[g == 0] = 0  # `g` leaves out the entries that bounds hold back.
        return change, np.abs(change) / shift


def judge_squares(descent: Descent, status: Status, tolerance: float | None) -> Verdict | None:
    """Judges Levenberg-Marquardt. Its Jacobian shows the curvature, so this costs no evaluation."""
    if status == Status.FAILED:
        return Verdict(
            FAILURE,
            "No step lowered the sum of squares. The Jacobian may be wrong or not finite, or the "
            "residuals not smooth.",
        )
    largest = np.abs(projected(descent.box, descent.here.x, descent.here.gradient)).max()
    if tolerance and largest <= tolerance:
        return _within(Residual.GRADIENT, largest, tolerance)
    with np.errstate(all="ignore"):
        if not largest or (tolerance is None and descent.is_converged()):
            return Verdict(SUCCESS, "Converged: an undamped step would change nothing.")
    return _at_floor(descent.here.x) if status == Status.PRECISION_FLOOR else None


def _within(kind: Residual, residual: float, bound: float) -> Verdict:
    return Verdict(SUCCESS, f"Converged: the {kind.value} is {residual:.2g}, within {bound:.2g}.")


def _at_floor(x: np.ndarray) -> Verdict:
    message = f"Reached the precision floor: {x.dtype} can resolve no further decrease."
    return Verdict(SUCCESS, message)
