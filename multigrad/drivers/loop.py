"""The loop behind `minimize` and `fit_full_batch`."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from multigrad.base.arguments import is_count
from multigrad.drivers.convergence import Convergence, Objective
from multigrad.drivers.runs import Run
from multigrad.engine.host_calls import raising_original_errors
from multigrad.optimizers.methods.method import Status
from multigrad.optimizers.result import Result
from multigrad.transforms.watch import is_differentiated


@dataclasses.dataclass
class Limits:
    max_iterations: int
    tolerance: float | None
    verbose: Any
    done: int = 0  # The iterations of an earlier run that this one resumes.

    def __post_init__(self) -> None:
        if not is_count(self.max_iterations, least=0):
            raise ValueError(
                f"`max_iterations` must be an integer from 0, not {self.max_iterations!r}."
            )
        tolerance = self.tolerance
        if tolerance is not None and not (
            isinstance(tolerance, numbers.Real) and float(tolerance) >= 0
        ):
            raise ValueError(f"`tolerance` must be None or a number from 0, not {tolerance!r}.")


def drive(
    run: Run,
    objective: Objective,
    result: Result,
    limits: Limits,
    on_step: Callable[[], bool],
    before_step: Callable[[], None] = lambda: None,
) -> None:
    """Goes on from the vector `result.x`, keeping `result` true at all times.

    `on_step` is called after each accepted step, and returns whether to stop. `before_step` is
    called before the first step, and before each that follows an accepted one.
    """
    x = result.x

    def counted(x: np.ndarray) -> tuple[float, np.ndarray]:
        result.nfev += 1
        with raising_original_errors():
            return objective(x)

    convergence = Convergence(limits.tolerance, x.dtype, counted)
    loss, g = counted(x)
    if not (np.isfinite(loss) and np.isfinite(g).all()):
        raise ValueError(
            f"At the starting point the objective ({loss}) or its gradient is not finite. Check the "
            "data and the starting point."
        )
    result.fun, result.history = loss, [loss]
    bar = keras.utils.Progbar(
        limits.max_iterations,
        verbose=2 if limits.verbose == 2 else 1,
        stateful_metrics=["loss"],
        unit_name="iteration",
    )
    following = run.begin(x, loss)
    is_evaluated = np.array_equal(following, x)
    at_limit = False, f"Reached the iteration limit of {limits.max_iterations}."
    stop = None if limits.max_iterations > limits.done else at_limit
    if stop is None:
        before_step()
    while stop is None:
        if not is_evaluated:
            x, (loss, g) = following, counted(following)
        progress = run.advance(x, g, loss)
        is_floor = progress.status == Status.PRECISION_FLOOR
        if is_floor and (lower := convergence.way_down(progress)) is not None:
            loss, g = counted(lower)
            progress = run.advance(run.begin(lower, loss), g, loss)._replace(stepped=True)
        if progress.stepped or progress.best_loss < result.fun:
            result.x, result.fun = progress.best.copy(), progress.best_loss
        if progress.stepped:
            result.nit += 1
            result.history.append(result.fun)
            if limits.verbose:
                bar.update(limits.done + result.nit, [("loss", result.fun)], finalize=False)
        is_told_to_stop = progress.stepped and on_step()
        if progress.status == Status.FAILED:
            stop = False, run.failure_reason
        elif convergence.is_met(progress, run.residual_kind):
            found = f"the {run.residual_kind.value} is {progress.residual:.2g}"
            stop = True, f"Converged: {found}, within {convergence.bound:.2g}."
        elif progress.status == Status.PRECISION_FLOOR:
            stop = True, f"Reached the precision floor: {x.dtype} can resolve no further decrease."
        elif is_told_to_stop:
            stop = False, "Stopped by a callback."
        elif limits.done + result.nit >= limits.max_iterations:
            stop = at_limit
        else:
            if progress.stepped:
                before_step()
            following, is_evaluated = run.next_point(), False
    result.success, result.message = stop
    result.history[-1] = result.fun
    if limits.verbose:
        bar.update(limits.done + result.nit, [("loss", result.fun)], finalize=True)
        print(result.message)


def refuse_gradient_through(driver: str, problem: Any) -> None:
    """`problem` is a nest of the tensors that define it."""
    if is_differentiated(problem):
        raise NotImplementedError(
            f"No gradient flows through `multigrad.{driver}`, and its problem depends on a value that "
            "is being differentiated. Use `multigrad.ops.fixed_point`, or an op with a backward of "
            "your own. If no gradient is wanted, use `keras.ops.stop_gradient`."
        )
