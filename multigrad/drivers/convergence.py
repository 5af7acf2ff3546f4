"""Decides when a run has converged or failed. No other module declares a success.

A run succeeds in one of two ways: it meets its tolerance, or it reaches the precision floor, where
its dtype can resolve no lower point. A method can be wrong about either, since it sees only its own
steps. So `Convergence` spends a few evaluations of its own to check the claim. If it finds a clearly
lower point, the method had stalled, and goes on from there. One that keeps stalling has failed.
"""

from typing import NamedTuple

import numpy as np
from multigrad.drivers.objective import Objective
from multigrad.drivers.verification import (
    Point,
    is_gradient_true,
    is_stuck_on_kink,
    lowest_near,
    off_level,
)
from multigrad.optimizers.methods.box import inside, projected
from multigrad.optimizers.methods.gauss_newton import Descent
from multigrad.optimizers.methods.method import Residual, Status
from multigrad.optimizers.result import FAILURE, SUCCESS

_MOST_STALLS = 30
_STALLED = (
    "Stalled: the method keeps stopping where lower points exist. Scale the unknowns to have similar "
    "effects, or use float64, or `multigrad.least_squares` for a sum of squares."
)
_UNBOUNDED = (
    "The loss kept falling until the numbers were about to overflow, so it may have no minimum. Check "
    "its sign, or give `bounds`."
)
_ON_KINK = (
    "Stalled on a kink, where the gradient jumps, and which may not be a minimum. Use RAlgorithm with "
    "`memory=None`, or a smooth function in place of `relu` or `abs`."
)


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

    Attributes:
        lower: Set when `judge` has refuted a claim: the point from which the method should go on.
    """

    def __init__(
        self,
        objective: Objective,
        tolerance: float | None,
        kind: Residual,
        failure_reason: str,
        passes_kinks: bool = False,
    ) -> None:
        self.objective, self.box = objective, objective.box
        self.kind, self.failure_reason, self.passes_kinks = kind, failure_reason, passes_kinks
        self.is_default, self.is_first = tolerance is None, True
        self.default = 1e-9 if objective.start.dtype == np.float64 else 1e-5
        self.bound = self.default if tolerance is None else tolerance
        self.lower: Point | None = None
        self.stalls, self.first_loss = 0, np.nan

    def judge(self, progress: Progress) -> Verdict | None:
        """Returns why the run ends, or `None` if it goes on."""
        if self.is_first:
            self.first_loss, self.is_first = progress.best_loss, False
            if self.is_default and self.kind is Residual.EXCESS_LOSS:
                self.bound *= min(1, progress.residual)
        is_met = progress.status != Status.FAILED and self._is_met(progress)
        if is_met and not self.is_default and self.kind is not Residual.EXCESS_LOSS:
            return _within(self.kind, progress.residual, self.bound)
        if is_met or progress.status != Status.RUNNING:
            return self._check_claim(progress, is_met)
        return None

    def _check_claim(self, progress: Progress, is_met: bool) -> Verdict | None:
        x, loss, gradient = progress.best, progress.best_loss, progress.gradient
        here = Point(x, loss, self.objective(x)[1].copy() if gradient is None else gradient)
        if _ran_away(self.objective.start, self.first_loss, here):
            return Verdict(FAILURE, _UNBOUNDED)
        if progress.status == Status.FAILED and (
            gradient is None or not is_gradient_true(self.objective, here)
        ):
            return Verdict(FAILURE, self.failure_reason)
        least_gain = _least_gain(self.objective.epsilon, here, self.first_loss)
        if is_met and (self.kind is Residual.EXCESS_LOSS or abs(loss) <= self.bound):
            least_gain += self.bound
        lowest = lowest_near(self.objective, here, least_gain)
        if lowest.loss < loss - least_gain:
            self.lower, self.stalls = lowest, self.stalls + 1
            return Verdict(FAILURE, _STALLED) if self.stalls > _MOST_STALLS else None
        may_be_on_kink = not (self.passes_kinks or (is_met and self.kind is Residual.GRADIENT))
        if may_be_on_kink and is_stuck_on_kink(self.objective, here, least_gain):
            return Verdict(FAILURE, _ON_KINK)
        return _within(self.kind, progress.residual, self.bound) if is_met else _at_floor(x)

    def _is_met(self, progress: Progress) -> bool:
        if not self.bound or not progress.residual <= self.bound:
            return False
        if not self.is_default or progress.gradient is None or not progress.residual:
            return True
        excess = self._excess(progress.best, projected(self.box, progress.best, progress.gradient))
        if excess > 1:  # Each look costs an evaluation, so wait until another could succeed.
            self.bound = progress.residual / min(max(excess, 2), 1e3)
        return excess <= 1

    def _excess(self, x: np.ndarray, g: np.ndarray) -> float:
        """Estimates the distance to the minimum, as a multiple of what the default tolerance allows."""
        moves = g != 0
        with np.errstate(all="ignore"):
            curvature = self._curvature(x, g)[moves]
            slopes = (np.abs(g) / np.maximum(np.abs(x), 1))[moves]
            overall = slopes.max() / curvature.max() / self.default
            # The flattest entries may lag, but not so far that they are still on their way.
            each = (slopes / curvature).max() / self.default**0.5
        return max(overall, each) if np.isfinite(overall + each) else np.inf

    def _curvature(self, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        """Estimates each entry's curvature from how the gradient changes over a short way downhill."""
        shift = (np.finfo(x.dtype).eps ** (1 / 3) * np.maximum(np.abs(x), 1)).astype(x.dtype)
        if self.box is not None:
            shift *= np.minimum(1, self.box.reaches(x, -shift * np.sign(g)))
        change = self.objective(inside(self.box, x - shift * np.sign(g)))[1] - g
        return np.abs(change) / shift


def judge_squares(
    objective: Objective, descent: Descent, status: Status, tolerance: float | None
) -> Verdict | None:
    """Judges Levenberg-Marquardt. Its Jacobian shows the curvature, except on a kink or where it is blind.

    Where the verification finds a lower point, the descent's next step goes there.
    """
    here = Point(descent.here.x, descent.here.loss, descent.here.gradient)
    largest = np.abs(projected(descent.box, here.x, here.gradient)).max()
    if status != Status.FAILED and tolerance and largest <= tolerance:
        return _within(Residual.GRADIENT, largest, tolerance)
    with np.errstate(all="ignore"):
        is_converged = status != Status.FAILED and (
            not largest or (tolerance is None and descent.is_converged())
        )
        if status == Status.RUNNING and not is_converged:
            return None
        loss = _SumOfSquares(descent, objective)
        least_gain = _least_gain(loss.epsilon, here, descent.unit_loss)
        if descent.here.is_blind():
            lowest = off_level(loss, here, least_gain)
            if lowest.loss < here.loss - least_gain and descent.plan_move(lowest.x):
                return None
        if status == Status.FAILED:
            return Verdict(FAILURE, descent.failure)
        if is_converged:
            return Verdict(SUCCESS, "Converged: an undamped step would change nothing.")
        if is_stuck_on_kink(loss, here, least_gain):
            return Verdict(FAILURE, _ON_KINK)
    return _at_floor(here.x)


class _SumOfSquares(Objective):
    """The loss of a descent, as a gradient method would see it."""

    def __init__(self, descent: Descent, problem: Objective) -> None:
        super().__init__(problem.start, problem.packing, descent.box, epsilon=problem.epsilon)
        self.descent = descent

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        return self.descent.loss_and_gradient(x)


def _ran_away(start: np.ndarray, first_loss: float, point: Point) -> bool:
    """Whether the loss, or the square of an unknown, has grown to the end of its dtype's range."""
    limit = float(np.finfo(start.dtype).max) / 1e3
    return point.loss < -limit < first_loss or abs(point.x).max() > limit**0.5 > abs(start).max()


def _least_gain(epsilon: float, point: Point, first_loss: float) -> float:
    """The smallest fall of the loss that is clearly more than rounding."""
    of_loss = max(1e-7 if epsilon < 1e-8 else 1e-4, 4 * epsilon) * abs(point.loss)
    of_point = epsilon * float(np.abs(point.gradient) @ np.abs(point.x, dtype=np.float64))
    # Towards a minimum of 0 at 0, the loss could otherwise halve for ever.
    return of_loss + of_point + epsilon**2 * min(1, abs(first_loss))


def _within(kind: Residual, residual: float, bound: float) -> Verdict:
    return Verdict(SUCCESS, f"Converged: the {kind.value} is {residual:.2g}, within {bound:.2g}.")


def _at_floor(x: np.ndarray) -> Verdict:
    message = f"Reached the precision floor: {x.dtype} can resolve no further decrease."
    return Verdict(SUCCESS, message)
