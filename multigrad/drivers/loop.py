"""The loop behind `minimize`, `least_squares` and `fit_full_batch`."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import keras
from multigrad.base.arguments import is_count
from multigrad.drivers.searches import Search
from multigrad.engine.host_calls import raising_original_errors
from multigrad.optimizers.result import CALLBACK, LIMIT, SUCCESS, Result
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
    search: Search,
    result: Result,
    limits: Limits,
    on_step: Callable[[], bool],
    before_step: Callable[[], None] = lambda: None,
) -> None:
    """Goes on from the vector `result.x`, keeping `result` true at all times.

    `on_step` is called after each accepted step, and returns whether to stop. `before_step` is
    called before the first step, and before each that follows an accepted one.
    """
    with raising_original_errors():
        search.start(result)
    result.history = [result.fun]
    bar = keras.utils.Progbar(
        limits.max_iterations,
        verbose=2 if limits.verbose == 2 else 1,
        stateful_metrics=["loss"],
        unit_name="iteration",
    )
    at_limit = LIMIT, f"Reached the iteration limit of {limits.max_iterations}."
    stop, stepped = None if limits.max_iterations > limits.done else at_limit, True
    while stop is None:
        if stepped:
            before_step()
        with raising_original_errors():
            stepped = search.advance(result)
        if stepped:
            result.nit += 1
            result.history.append(result.fun)
            if limits.verbose:
                bar.update(limits.done + result.nit, [("loss", result.fun)], finalize=False)
        is_told_to_stop = stepped and on_step()
        with raising_original_errors():
            stop = search.verdict()
        if stop is None and is_told_to_stop:
            stop = CALLBACK, "Stopped by a callback."
        elif stop is None and limits.done + result.nit >= limits.max_iterations:
            stop = at_limit
    result.status, result.message = stop
    result.success, result.history[-1] = result.status == SUCCESS, result.fun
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
