"""What a driver advances: an optimizer on a loss and its gradient, or Levenberg-Marquardt on residuals."""

from typing import Any, Protocol

import numpy as np
from multigrad.drivers.convergence import Convergence, Objective
from multigrad.drivers.runs import Run
from multigrad.optimizers.methods.box import Box, projected
from multigrad.optimizers.methods.gauss_newton import Descent, start_advice
from multigrad.optimizers.methods.method import Residual, Status
from multigrad.optimizers.result import FAILURE, SUCCESS, Result

Verdict = tuple[int, str] | None
"""A status and a message, or `None` to go on."""


class Search(Protocol):
    """It writes `x`, `fun`, `jac` and the counts into the result, all flat."""

    def start(self, result: Result) -> None:
        """Evaluates at `result.x`."""

    def advance(self, result: Result) -> bool:
        """Evaluates some more, and returns whether a step was accepted."""

    def verdict(self) -> Verdict: ...


def _at_floor(x: np.ndarray) -> Verdict:
    return SUCCESS, f"Reached the precision floor: {x.dtype} can resolve no further decrease."


class GradientSearch:
    def __init__(
        self, run: Run, objective: Objective, tolerance: float | None, box: Box | None
    ) -> None:
        self.run, self.objective, self.tolerance, self.box = run, objective, tolerance, box

    def start(self, result: Result) -> None:
        def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
            result.nfev += 1
            return self.objective(x)

        x, self.evaluate = result.x, evaluate
        self.convergence = Convergence(self.tolerance, x.dtype, evaluate, self.box)
        loss, g = evaluate(x)
        if not (np.isfinite(loss) and np.isfinite(g).all()):
            raise ValueError(
                f"At the starting point the objective ({loss}) or its gradient is not finite. "
                f"{start_advice(self.box, x)}"
            )
        result.fun, result.jac = loss, g.copy()
        first = self.run.begin(x, loss)
        self.first: tuple[Any, ...] | None = (
            (first, loss, g) if np.array_equal(first, x) else (first,)
        )

    def advance(self, result: Result) -> bool:
        run = self.run
        (x, *known), self.first = self.first or (run.next_point(),), None
        loss, g = known or self.evaluate(x)
        progress = run.advance(x, g, loss)
        is_floor = progress.status == Status.PRECISION_FLOOR
        if is_floor and (lower := self.convergence.way_down(progress)) is not None:
            loss, g = self.evaluate(lower)
            progress = run.advance(run.begin(lower, loss), g, loss)._replace(stepped=True)
        if progress.stepped or progress.best_loss < result.fun:
            if progress.gradient is not None or progress.best_loss < result.fun:
                result.jac = np.array(g if progress.gradient is None else progress.gradient)
            result.x, result.fun = progress.best.copy(), progress.best_loss
        self.progress = progress
        return progress.stepped

    def verdict(self) -> Verdict:
        run, progress = self.run, self.progress
        if progress.status == Status.FAILED:
            return FAILURE, run.failure_reason
        if self.convergence.is_met(progress, run.residual_kind):
            found = f"the {run.residual_kind.value} is {progress.residual:.2g}"
            return SUCCESS, f"Converged: {found}, within {self.convergence.bound:.2g}."
        return _at_floor(progress.best) if progress.status == Status.PRECISION_FLOOR else None


class SquaresSearch:
    def __init__(self, descent: Descent, tolerance: float | None) -> None:
        self.descent, self.tolerance, self.status = descent, tolerance, Status.RUNNING

    def start(self, result: Result) -> None:
        with np.errstate(all="ignore"):
            self.descent.start(result.x)
        self._report(result)

    def advance(self, result: Result) -> bool:
        before = self.descent.here
        if result.nit or self.verdict() is None:
            with np.errstate(all="ignore"):
                self.status = self.descent.step()
        self._report(result)
        return self.descent.here is not before

    def _report(self, result: Result) -> None:
        descent = self.descent
        result.x, result.fun, result.jac = descent.here.x, descent.here.loss, descent.here.gradient
        result.nfev, result.njev = descent.evaluations, descent.jacobians

    def verdict(self) -> Verdict:
        descent = self.descent
        if self.status == Status.FAILED:
            return FAILURE, (
                "No step lowered the sum of squares. The Jacobian may be wrong or not finite, or the "
                "residuals not smooth."
            )
        largest = np.abs(projected(descent.box, descent.here.x, descent.here.gradient)).max()
        if self.tolerance and largest <= self.tolerance:
            found = f"the {Residual.GRADIENT.value} is {largest:.2g}"
            return SUCCESS, f"Converged: {found}, within {self.tolerance:.2g}."
        with np.errstate(all="ignore"):
            if not largest or (self.tolerance is None and descent.is_converged()):
                return SUCCESS, "Converged: an undamped step would change nothing."
        return _at_floor(descent.here.x) if self.status == Status.PRECISION_FLOOR else None
