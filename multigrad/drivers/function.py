"""Minimizes a plain function of tensors, or a sum of squares."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from multigrad.drivers.function_objectives import FunctionObjective, FunctionSquares
from multigrad.drivers.loop import Limits, drive
from multigrad.drivers.runs import run_for
from multigrad.drivers.searches import GradientSearch, Search, SquaresSearch
from multigrad.drivers.unknowns import Unknowns
from multigrad.engine.rule import Tensor
from multigrad.optimizers.bounds import Bounds
from multigrad.optimizers.methods.gauss_newton import Descent, initial_state
from multigrad.optimizers.ready_made import LBFGS, MAX_MATRIX_BYTES
from multigrad.optimizers.result import Result


def minimize(
    fun: Callable[[Any], Tensor],
    x0: Any,
    optimizer: keras.optimizers.Optimizer | None = None,
    *,
    max_iterations: int = 1000,
    tolerance: float | None = None,
    callback: Callable[[Result], Any] | None = None,
    verbose: int = 0,
    run_eagerly: bool = False,
    bounds: Bounds | None = None,
    has_aux: bool = False,
) -> Result:
    """Minimizes `fun`, which maps a value like `x0` to a scalar tensor.

    Args:
        fun: Written in `keras.ops`. It is compiled once, with its gradient. What it writes to
            variables, such as batch statistics, is dropped.
        x0: The start: a tensor, an array or a nest of them, real or complex.
        optimizer: Defaults to `LBFGS()`. Passed again with the last result as `x0`, it carries on.
        max_iterations: The most steps to accept.
        tolerance: Stops when the largest gradient entry is within it. 0 turns the test off. The
            default is 1e-5 in float32 and 1e-9 in float64, and less where the loss is flat, so that
            it suits a loss of any scale. Shor's methods use a test of their own.
        callback: Gets the `Result` so far after each accepted step. To stop, it returns True or
            raises `StopIteration`.
        verbose: Whether to show a progress bar.
        run_eagerly: Leaves `fun` uncompiled, so that it may branch in Python.
        bounds: A `Bounds`, outside which `fun` is never evaluated. A start outside is moved inside. The
            tolerance then ignores the entries that a bound holds back.
        has_aux: If true, `fun` returns `(loss, aux)`, and the result's `aux` is that at its `x`.

    Examples:
        >>> rosenbrock = lambda p: (1 - p["a"]) ** 2 + 100 * (p["b"] - p["a"] ** 2) ** 2
        >>> result = mg.minimize(rosenbrock, {"a": -1.2, "b": 1.0})
        >>> result.success, round(float(result.x["a"]), 3)
        (True, 1.0)
    """
    limits = Limits(max_iterations, tolerance, verbose)
    unknowns = Unknowns(x0, bounds, "minimize")
    objective, box = FunctionObjective(fun, unknowns, has_aux, run_eagerly), unknowns.box
    run = run_for(
        LBFGS() if optimizer is None else optimizer, unknowns.start, unknowns.packing, box
    )
    search = GradientSearch(run, objective, tolerance, box)
    flat, shaped = _drive(search, unknowns, limits, callback, objective.aux_at)
    run.store(flat.x)
    return shaped


def least_squares(
    residual: Callable[[Any], Any],
    x0: Any,
    *,
    bounds: Bounds | None = None,
    max_iterations: int = 1000,
    tolerance: float | None = None,
    callback: Callable[[Result], Any] | None = None,
    verbose: int = 0,
    run_eagerly: bool = False,
    max_matrix_bytes: int = MAX_MATRIX_BYTES,
) -> Result:
    """Minimizes the sum of the squares of `residual(x)`, by Levenberg-Marquardt.

    The result's `fun` is that sum, with no factor of ½, and `covariance` estimates that of `x`.

    Args:
        residual: Maps a value like `x0` to a tensor or a nest of them, real or complex.
        x0: As for `minimize`, like `bounds`, `max_iterations`, `callback`, `verbose` and `run_eagerly`.
        tolerance: Stops when the largest gradient entry is within it. 0 turns the test off. By default
            it stops when an undamped step would change neither `fun` nor `x` beyond rounding.
        max_matrix_bytes: A larger Jacobian is refused.

    Examples:
        >>> t, y = ops.array([0.0, 1.0, 2.0]), ops.array([4.0, 2.0, 1.0])
        >>> result = mg.least_squares(lambda p: p[0] * p[1] ** t - y, np.float32([1, 1]))
        >>> [round(float(each), 3) for each in result.x]
        [4.0, 0.5]
    """
    limits = Limits(max_iterations, tolerance, verbose)
    if not (isinstance(max_matrix_bytes, numbers.Real) and float(max_matrix_bytes) > 0):
        raise ValueError(f"`max_matrix_bytes` must be a positive number, not {max_matrix_bytes!r}.")
    unknowns = Unknowns(x0, bounds, "least_squares")
    squares = FunctionSquares(residual, unknowns, max_matrix_bytes, run_eagerly)
    state = initial_state(unknowns.start)
    descent = Descent("least_squares", squares, state, unknowns.box, True, max_matrix_bytes)
    _, result = _drive(
        SquaresSearch(descent, tolerance), unknowns, limits, callback, lambda _: None
    )
    result.covariance = descent.covariance()
    return result


def _drive(
    search: Search,
    unknowns: Unknowns,
    limits: Limits,
    callback: Callable[[Result], Any] | None,
    aux_at: Callable[[np.ndarray], Any],
) -> tuple[Result, Result]:
    """Returns the result on flat vectors, and shaped like `x0`."""
    result = Result(unknowns.start)

    def shaped() -> Result:
        x, jac = unknowns.arrays(result.x), unknowns.arrays(result.jac)
        return dataclasses.replace(result, x=x, jac=jac, aux=aux_at(result.x))

    def on_step() -> bool:
        try:
            return callback is not None and _says_stop(callback(shaped()))
        except StopIteration:
            return True

    drive(search, result, limits, on_step)
    return result, shaped()


def _says_stop(answer: Any) -> bool:
    """A callback may return anything, such as the result of its last line."""
    return getattr(answer, "shape", ()) == () and answer in (True, np.True_)
