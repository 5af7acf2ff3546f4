"""The three drivers. Each makes an `Objective`, starts a `Solver` on it, and owns the loop.

The user's callbacks are called from here and nowhere else, between two steps of the solver.
"""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import keras
import numpy as np
from multigrad.base import nests
from multigrad.base.arguments import is_count
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import (
    in_scope,
    in_stateless_scope,
    initialize_new_variables,
    take_initial_epoch,
    weights_of,
)
from multigrad.base.versions import X64_REMEDY
from multigrad.callbacks import ResetStates
from multigrad.drivers.function_objective import FunctionObjective, refuse_gradient_through
from multigrad.drivers.model_objective import ModelObjective
from multigrad.drivers.model_squares import ModelSquares, refuse_other_losses
from multigrad.drivers.solver import Limits, Solver, SquaresSolver, solver_for
from multigrad.drivers.survey import Survey
from multigrad.engine.host_calls import raising_original_errors
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import refuse_complex_weight, refuse_narrowed_float64
from multigrad.optimizers.bounds import Bounds
from multigrad.optimizers.levenberg_marquardt import LevenbergMarquardt
from multigrad.optimizers.methods.robust_losses import robust_loss
from multigrad.optimizers.ready_made import LBFGS, MAX_MATRIX_BYTES
from multigrad.optimizers.result import CALLBACK, FAILURE, Result
from multigrad.transforms.arguments import uncompiled
from multigrad.variables.models import to_tensors, unwrapped


@uncompiled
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

    The run works in the dtype of `x0` as a tensor, or in float64 while that is `floatx`. It needs values, so
    for compiled code call it in a host op. In an op's forward it runs only eagerly, and one of Keras's own
    optimizers must be made outside the op.

    A method can stall in a narrow valley, so each claim of convergence is checked, unless a gradient or a
    distance has met a `tolerance` that you gave. The check follows up to 20 conjugate directions downhill,
    and looks for a way off a saddle or a plateau. If it finds a clearly lower point, the optimizer goes on
    from there. After 30 such stalls the run fails.

    Args:
        fun: Written in `keras.ops`. It is compiled once with its gradient, except on torch. What it
            writes to variables, such as batch statistics, is dropped, and its dropout masks stay fixed.
        x0: The start: a tensor, an array or a nest of them, real or complex.
        optimizer: Any Keras optimizer. Defaults to `LBFGS()`. To carry on with a run, pass the same one
            again, with the last `result.x` as `x0`.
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
    objective = FunctionObjective(
        "minimize", fun, x0, bounds, run_eagerly=run_eagerly, has_aux=has_aux
    )

    def solve() -> Result:
        solver = solver_for(LBFGS() if optimizer is None else optimizer, objective, limits)
        _solve_function(solver, objective, callback)
        return _like_x0(solver.result, objective)

    # An op's forward runs in a scope, which would hold back the optimizer's own variables.
    if in_stateless_scope():
        initialize_new_variables()
    return in_scope(None, solve)


@uncompiled
def least_squares(
    residual: Callable[[Any], Any],
    x0: Any,
    *,
    bounds: Bounds | None = None,
    loss: Literal["linear", "soft_l1", "huber", "cauchy"] = "linear",
    f_scale: float = 1.0,
    max_iterations: int = 1000,
    tolerance: float | None = None,
    callback: Callable[[Result], Any] | None = None,
    verbose: int = 0,
    run_eagerly: bool = False,
    max_matrix_bytes: int = MAX_MATRIX_BYTES,
) -> Result:
    """Minimizes the sum of the squares of `residual(x)`, by `LevenbergMarquardt`'s method.

    The result's `fun` is that sum, with no factor of ½. Its `residuals` are those at `x`, and its
    `covariance` estimates that of `x`. The run fails if no step lowers the sum and rounding doesn't explain
    that. The message then names the cause: a plateau, a kink, a wrong Jacobian or residuals that change.

    With up to 100 unknowns, two more things are done. A rank-deficient Jacobian can hide a saddle or a
    plateau, so the solver looks for a way off before it stops, at about one Jacobian for each unknown, up
    to 20. It can't leave a plateau whose slope is exactly 0, and may report success there, with an infinite
    `covariance`. And where the chain rule gives NaN, as for (t/k)ⁿ at t = 0, it takes differences.

    Half precision, dropout in training mode, and residuals or a Jacobian that are not finite at the start
    are refused. Later in the run, the solver backs off from such a point. Through a host op's finite
    differences, a Jacobian costs at most one set of differences.

    Args:
        residual: Maps a value like `x0` to a tensor or a nest of them, real or complex.
        x0: As for `minimize`. So are `bounds`, `max_iterations`, `callback`, `verbose` and `run_eagerly`.
        loss: Limits the pull of outliers, as in SciPy. The sum becomes Σ f_scale²·ρ(|r/f_scale|²),
            where ρ(z) is z for "linear", 2(√(1 + z) − 1) for "soft_l1", z up to 1 and then 2√z − 1
            for "huber", and ln(1 + z) for "cauchy". `history`, `jac` and `tolerance` refer to that sum too.
            Under "soft_l1" and "huber", the rounding of a huge outlier can hide the other residuals, so
            use float64 or "cauchy" for that.
        f_scale: The size at which a residual starts to count as an outlier. "linear" ignores it.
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
    objective = FunctionObjective(
        "least_squares",
        residual,
        x0,
        bounds,
        run_eagerly=run_eagerly,
        max_matrix_bytes=max_matrix_bytes,
    )
    robust = robust_loss(loss, f_scale, lambda: objective.residual_layout.pairs)
    solver = SquaresSolver(objective, limits, max_matrix_bytes=max_matrix_bytes, robust=robust)
    _solve_function(solver, objective, callback)
    solver.add_covariance()
    return _like_x0(solver.result, objective)


def _solve_function(
    solver: Solver, objective: FunctionObjective, callback: Callable[[Result], Any] | None
) -> None:
    while solver.is_running:
        if solver.step():
            stop = callback is not None and objective.as_called(
                _says_stop, callback, _like_x0(solver.result, objective)
            )
            solver.judge(stop)
    solver.store()


def _like_x0(flat: Result, objective: FunctionObjective) -> Result:
    x, jac = objective.layout.arrays(flat.x), objective.layout.arrays(flat.jac)
    residuals = None if flat.residuals is None else objective.residual_layout.arrays(flat.residuals)
    return dataclasses.replace(
        flat, x=x, jac=jac, aux=objective.aux_at(flat.x), residuals=residuals
    )


def _says_stop(callback: Callable[[Result], Any], result: Result) -> bool:
    """Whether the callback returned True or raised `StopIteration`. Any other result is ignored."""
    try:
        answer = callback(result)
    except StopIteration:
        return True
    return getattr(answer, "shape", ()) == () and answer in (True, np.True_)


def fit_full_batch(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    sample_weight: Any = None,
    max_iterations: int = 1000,
    tolerance: float | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    verbose: int = 1,
) -> Result:
    """Trains a compiled model on all its data at once, until its optimizer converges.

    The objective is the compiled loss, with regularizers and added losses. Convergence is tested as in
    `minimize`. The model is left at the best point, even after Ctrl-C. Constraints apply to the start too,
    and under `mixed_float16` the loss is scaled, as in `fit`.

    Each call compiles the objective again, so it sees any change to the model. A later call keeps the
    optimizer's curvature or damping, even on new data, where only Shor's methods start afresh.

    Dropout masks and the layers' state are held fixed, and `result.fun` is the loss under those masks. A
    batch normalization that runs in training mode ends with the statistics of the data. If it is called
    several times, it ends with their mean. `result.fun` is then the loss in inference mode, and `success`
    is false if that differs from the loss that training reached.

    A model is refused if its `fit` does more than descend one fixed loss. Examples are a `train_step` of its
    own, `use_ema`, `SpectralNormalization`, batch normalization with `renorm`, and a `Prune` with steps left.
    So is a weight that is read in the backward of a custom gradient, in a `TorchModuleWrapper`, or on
    TensorFlow and torch inside `keras.remat`.

    Args:
        model: A compiled model. While `floatx` is float64, its weights must be too.
        x: The inputs: an array, a tensor or a nest of them, as are `y` and `sample_weight`.
        batch_size: The most rows to evaluate at once. It only bounds memory, though dropout masks depend on
            it. A loss that depends on the split is refused, as with batch normalization or a mask.
        max_iterations: As for `minimize`. So are `tolerance` and `verbose`. After `BackupAndRestore`, the
            earlier iterations count too.
        callbacks: Keras callbacks. Each accepted step is an epoch, with "loss" in its logs. Between
            epochs they may not change what the loss depends on. If one sets other weights at the end, as
            `restore_best_weights` may, the result describes those.
    """
    limits = Limits(max_iterations, tolerance, verbose)
    if batch_size is not None and not is_count(batch_size):
        raise ValueError(f"`batch_size` must be None or a positive integer, not {batch_size!r}.")
    if getattr(model, "optimizer", None) is None:
        raise ValueError(
            "fit_full_batch needs a compiled model. Call `model.compile(optimizer, loss)`."
        )
    if any(isinstance(callback, ResetStates) for callback in callbacks or ()):
        raise ValueError(
            "fit_full_batch holds state fixed. Call `reset_states` first, not ResetStates."
        )
    for weight in model.trainable_weights:
        refuse_complex_weight(weight)
        refuse_narrowed_float64(weight.dtype)
        if keras.config.floatx() == "float64" != weight.dtype:
            raise RefusedValue.of(
                "precision",
                f"Keras's `floatx` is float64, but the weight {weight.path!r} is {weight.dtype}, which "
                f"is all that the fit could reach. Call {X64_REMEDY} before you make the model.",
            )
    dtypes = [model.variable_dtype, *(weight.dtype for weight in model.trainable_weights)]
    refuse_gradient_through("fit_full_batch", (x, y, sample_weight))
    data = to_tensors((x, y, sample_weight), dtypes)
    optimizer = unwrapped(model.optimizer)
    survey = _prepare(model, nests.map_leaves(lambda leaf: leaf[: batch_size or None], data))

    model.stop_training = False
    listeners = keras.callbacks.CallbackList(
        callbacks, model=model, epochs=max_iterations, steps=1, verbose=0
    )
    listeners.on_train_begin()  # It may load weights, so they are read after it.
    limits = dataclasses.replace(limits, done=take_initial_epoch(model))
    kind = ModelSquares if isinstance(optimizer, LevenbergMarquardt) else ModelObjective
    with raising_original_errors():
        # Traced anew at each call, as nothing tells whether a Python attribute has changed.
        objective = kind(model, survey, data, batch_size)
    solver = solver_for(optimizer, objective, limits)
    try:
        while solver.is_running:  # Callbacks see each iteration as an epoch of one batch.
            epoch = solver.iteration
            if callbacks:
                with _changing_nothing(survey):
                    listeners.on_epoch_begin(epoch)
                    listeners.on_train_batch_begin(0)
                solver.refresh()
            if solver.step():
                if callbacks:
                    _put_best_in_model(solver, objective)
                    with _changing_nothing(survey):
                        listeners.on_train_batch_end(0, {"loss": solver.result.fun})
                        listeners.on_epoch_end(epoch, {"loss": solver.result.fun})
                solver.judge(stop=model.stop_training)
    finally:
        _put_best_in_model(solver, objective)

    result = solver.result
    if survey.inexact_norms and (result.nit or result.success):
        _report_loss_in_inference(result, objective)
    listeners.on_train_end({"loss": result.fun})
    if callbacks:
        _follow_a_last_change(result, objective)
    result.x, result.jac = map(objective.packing.arrays, (result.x, result.jac))
    return result


def _prepare(model: keras.Model, sample: Any) -> Survey:
    """Builds the model and its optimizer, which a callback may need as training begins."""
    optimizer, replicas = unwrapped(model.optimizer), plugin().replicas
    with replicas.of_model(model) as replica_count, raising_original_errors():
        survey = Survey(model, sample)
        if isinstance(optimizer, LevenbergMarquardt):
            refuse_other_losses(model, survey, replica_count)
        replicas.start_equal(model)  # First, as an optimizer's state may start from the weights.
        if not optimizer.built:
            model.optimizer.build(survey.weights)
    if list(map(id, weights_of(optimizer))) != list(map(id, survey.weights)):
        raise ValueError("The trainable weights have changed. Compile with a new optimizer.")
    return survey


@contextlib.contextmanager
def _changing_nothing(survey: Survey) -> Iterator[None]:
    """A block for callbacks, which may not change a variable that the loss depends on."""
    before = [(each, each.numpy().tobytes()) for each in (*survey.weights, *survey.constants)]
    yield
    for variable, value in before:
        if variable.numpy().tobytes() != value:
            raise ValueError(
                f"A callback changed {variable.path!r}, but fit_full_batch needs its point and its "
                "objective left alone. Make such a change between two calls, or use `fit`."
            )


def _put_best_in_model(solver: Solver, objective: ModelObjective) -> None:
    result = solver.result
    objective.set_weights(result.x)
    solver.store()
    if result.nit or result.success:
        objective.update_batch_statistics(result.x)


def _report_loss_in_inference(result: Result, objective: ModelObjective) -> None:
    """Puts the loss in inference mode into the result, and fails the run if training reached another.

    A batch normalization has one set of statistics, while in training each of its calls has its own.
    """
    trained, result.fun = result.fun, objective.loss_in_inference(result.x)
    if not np.isclose(result.fun, trained, rtol=1e-3, atol=1e-6 * result.history[0]):
        result.success, result.status = False, FAILURE
        result.message += (
            f" But the loss is {result.fun:.3g}, not {trained:.3g}: the batch normalization "
            f"{objective.survey.inexact_norms[0].name!r} is called on inputs with different statistics, or "
            "has a momentum of 1. Give each input a layer of its own, with a lower one."
        )


def _follow_a_last_change(result: Result, objective: ModelObjective) -> None:
    """Updates the result if a callback set other weights at the end, as `restore_best_weights` may."""
    x = objective.current_point()
    if not np.array_equal(x, objective.packing.rounded(result.x)):
        result.x, result.success, result.status = x, False, CALLBACK
        result.fun, result.jac = objective(x)
        if objective.survey.inexact_norms:
            result.fun = objective.loss_in_inference(x)
        result.message += " A callback then set other weights, which `x` and `fun` describe."
