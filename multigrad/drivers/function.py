"""Minimizes a plain function of tensors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from multigrad.base import nests
from multigrad.drivers.convergence import Objective
from multigrad.drivers.loop import Limits, drive, refuse_gradient_through
from multigrad.drivers.runs import run_for
from multigrad.drivers.unknowns import Unknowns
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, is_float, is_tensor
from multigrad.optimizers.ready_made import LBFGS
from multigrad.optimizers.result import Result
from multigrad.transforms.watch import Watch, in_transform
from multigrad.variables.lifting import standing_in
from multigrad.variables.scope import VariableScope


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

    Example:
        >>> rosenbrock = lambda p: (1 - p["a"]) ** 2 + 100 * (p["b"] - p["a"] ** 2) ** 2
        >>> result = mg.minimize(rosenbrock, {"a": -1.2, "b": 1.0})
        >>> result.success, round(float(result.x["a"]), 3)
        (True, 1.0)
    """
    limits = Limits(max_iterations, tolerance, verbose)
    unknowns = Unknowns(x0, "minimize")
    if in_transform():
        with VariableScope():
            refuse_gradient_through("minimize", fun(unknowns.first))
    result = Result(unknowns.start)
    run = run_for(LBFGS() if optimizer is None else optimizer, result.x, unknowns.packing)

    def shaped() -> Result:
        return dataclasses.replace(result, x=unknowns.arrays(result.x))

    def on_step() -> bool:
        try:
            return callback is not None and _says_stop(callback(shaped()))
        except StopIteration:
            return True

    drive(run, _compile(fun, unknowns, run_eagerly), result, limits, on_step)
    run.store(result.x)
    return shaped()


def _says_stop(answer: Any) -> bool:
    """A callback may return anything, such as the result of its last line."""
    return getattr(answer, "shape", ()) == () and answer in (True, np.True_)


def _compile(fun: Callable[[Any], Tensor], unknowns: Unknowns, eager: bool) -> Objective:
    is_new, packing = True, unknowns.packing

    def run(vector: Tensor, x: Any) -> Any:
        nonlocal is_new
        was_new, is_new = is_new, False
        return Watch([vector], []).run(fun, [x]) if was_new else fun(x)

    def loss_of(vector: Tensor) -> list[Tensor]:
        # Its writes are dropped, so the objective stays the same.
        with standing_in("minimize", ()):
            loss = run(vector, unknowns.tensors(vector))
        if not is_tensor(loss) or len(loss.shape) or not is_float(dtype_of(loss)):
            raise ValueError(
                f"minimize's `fun` returned {nests.outline_of(loss)}. Return a float scalar made with "
                "`keras.ops`, such as a sum or a mean."
            )
        return [cast(loss, packing.dtype)]

    one = cast(1.0, packing.dtype)

    def loss_and_gradient(vector: Tensor) -> tuple[Tensor, Tensor]:
        (loss,), pull = plugin().vjp(loss_of, [vector])
        return loss, pull([one])[0]

    compiled = plugin().compile(loss_and_gradient, eager=eager)

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        with plugin().full_precision():
            loss, gradient = map(plugin().to_numpy, compiled(plugin().from_numpy(x)))
        return float(loss), gradient

    return objective
