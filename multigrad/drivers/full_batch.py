"""Trains a compiled model on all of its data at once."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from multigrad.base import nests
from multigrad.base.arguments import is_count
from multigrad.base.keras_internals import take_initial_epoch, weights_of
from multigrad.callbacks import ResetStates
from multigrad.drivers.epochs import Epochs
from multigrad.drivers.loop import Limits, drive, refuse_gradient_through
from multigrad.drivers.model_objective import ModelObjective
from multigrad.drivers.model_squares import ModelSquares, refuse_other_losses
from multigrad.drivers.runs import Run, run_for
from multigrad.drivers.searches import GradientSearch, Search, SquaresSearch
from multigrad.drivers.survey import LossDependencies
from multigrad.engine.host_calls import raising_original_errors
from multigrad.engine.plugin import plugin
from multigrad.engine.tensors import refuse_complex_weight
from multigrad.optimizers.levenberg_marquardt import LevenbergMarquardt
from multigrad.optimizers.methods.gauss_newton import Descent
from multigrad.optimizers.ready_made import ReadyMade, read_state, write_state
from multigrad.optimizers.result import CALLBACK, FAILURE, Result
from multigrad.variables.models import to_tensors, unwrapped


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
    """Minimizes the compiled loss, with regularizers and added losses, by the compiled optimizer.

    The model is left at the best point, even after Ctrl-C. A later call keeps the optimizer's
    curvature or damping. Dropout masks and the layers' state are held fixed throughout.

    Args:
        model: A compiled model.
        x: The inputs: an array, a tensor or a nest of them, as are `y` and `sample_weight`.
        batch_size: The most rows to evaluate at once. It only bounds memory.
        max_iterations: As for `minimize`, like `tolerance` and `verbose`.
        callbacks: Keras callbacks. Each accepted step is an epoch, with "loss" in its logs. Between
            epochs they may not change what the loss depends on.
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
    dtypes = [model.variable_dtype, *(weight.dtype for weight in model.trainable_weights)]
    refuse_gradient_through("fit_full_batch", (x, y, sample_weight))
    data = to_tensors((x, y, sample_weight), dtypes)
    optimizer = unwrapped(model.optimizer)
    replicas = plugin().replicas
    with replicas.of_model(model) as replica_count, raising_original_errors():
        sample = nests.map_leaves(lambda leaf: leaf[: batch_size or None], data)
        # Traced anew at each call, as nothing tells whether a Python attribute has changed.
        objective = ModelObjective(model, LossDependencies(model, sample))
        if isinstance(optimizer, LevenbergMarquardt):
            refuse_other_losses(model, objective.dependencies)
            if replica_count > 1:
                raise NotImplementedError(
                    "LevenbergMarquardt runs on one replica. On several, use LBFGS."
                )
        replicas.start_equal(model)  # First, as an optimizer's state may start from the weights.
        if not optimizer.built:
            model.optimizer.build(objective.weights)
    weights, packing = objective.weights, objective.packing
    if list(map(id, weights_of(optimizer))) != list(map(id, weights)):
        raise ValueError("The trainable weights have changed. Compile with a new optimizer.")

    model.stop_training = False
    fixed = [*weights, *objective.dependencies.constants]
    epochs = Epochs(model, callbacks, limits.max_iterations, fixed)
    epochs.listeners.on_train_begin()  # It may load weights, so they are read after it.
    limits.done = take_initial_epoch(model)
    with replicas.of_model(model), raising_original_errors():
        objective.load(data, batch_size, replica_count)
    result = Result(packing.join([_within_constraint(weight) for weight in weights]))
    run: Run | _SquaresRun
    search: Search
    if isinstance(optimizer, LevenbergMarquardt):
        run = _SquaresRun(optimizer, objective)
        search = SquaresSearch(run.descent, tolerance)
    else:
        run = run_for(optimizer, result.x, packing, objective.box, weights)
        search = GradientSearch(run, objective, tolerance, objective.box)

    earlier_steps = int(optimizer.iterations.numpy()) if isinstance(optimizer, ReadyMade) else None

    def put_best_in_model() -> None:
        plugin().assign(weights, packing.split_and_cast(result.x.copy()))
        run.store(result.x)
        if earlier_steps is not None:  # Other optimizers count for themselves, in `apply`.
            optimizer.iterations.assign(earlier_steps + result.nit)
        if result.nit or result.success:
            objective.update_batch_statistics(result.x)

    def before_step() -> None:
        if callbacks:
            epochs.begin(limits.done + result.nit)
            run.refresh()

    def on_step() -> bool:
        if callbacks:
            put_best_in_model()
            epochs.end(limits.done + result.nit - 1, result.fun)
        return model.stop_training

    try:
        drive(search, result, limits, on_step, before_step)
    finally:
        if result.history:  # A start that is refused changes nothing.
            put_best_in_model()
    if objective.inexact_norms and (result.nit or result.success):
        _report_loss_in_inference(result, objective)
    epochs.listeners.on_train_end({"loss": result.fun})
    if callbacks:
        _follow_a_last_change(result, objective)
    result.x, result.jac = packing.arrays(result.x), packing.arrays(result.jac)
    return result


class _SquaresRun:
    """Gives Levenberg-Marquardt a model's residuals, and the state that its optimizer holds."""

    def __init__(self, optimizer: LevenbergMarquardt, objective: ModelObjective) -> None:
        self.optimizer, squares = optimizer, ModelSquares(objective)
        with raising_original_errors():
            squares.require_separate_rows()
        settings = optimizer.scaled, optimizer.max_matrix_bytes
        self.descent = Descent(
            "LevenbergMarquardt", squares, read_state(optimizer), objective.box, *settings
        )

    def refresh(self) -> None:
        """It has no setting that a callback would change."""

    def store(self, best: np.ndarray) -> None:
        write_state(self.optimizer, self.descent.arrays)


def _within_constraint(weight: keras.Variable) -> np.ndarray:
    """A start outside could stay the best point for good."""
    if weight.constraint is None:
        return weight.numpy()
    return keras.ops.convert_to_numpy(weight.constraint(plugin().read(weight)))


def _report_loss_in_inference(result: Result, objective: ModelObjective) -> None:
    """A layer has one set of statistics, while in training each of its calls has its own."""
    trained, result.fun = result.fun, objective.loss_in_inference(result.x)
    if not np.isclose(result.fun, trained, rtol=1e-3, atol=1e-6 * result.history[0]):
        result.success, result.status = False, FAILURE
        result.message += (
            f" But the loss is {result.fun:.3g}, not {trained:.3g}: the batch normalization "
            f"{objective.inexact_norms[0].name!r} is called on inputs with different statistics, or "
            "has a momentum of 1. Give each input a layer of its own, with a lower one."
        )


def _follow_a_last_change(result: Result, objective: ModelObjective) -> None:
    """`restore_best_weights` may put earlier weights back as training ends."""
    x = objective.packing.join([weight.numpy() for weight in objective.weights])
    if not np.array_equal(x, objective.packing.rounded(result.x)):
        result.x, result.success, result.status = x, False, CALLBACK
        result.fun, result.jac = objective(x)
        if objective.inexact_norms:
            result.fun = objective.loss_in_inference(x)
        result.message += " A callback then set other weights, which `x` and `fun` describe."
