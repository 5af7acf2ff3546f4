"""Trains a compiled model on all of its data at once."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from multigrad.callbacks import ResetStates
from multigrad.core import nests
from multigrad.core.arguments import Untracked, is_count
from multigrad.core.discovery import plugin
from multigrad.core.models import to_tensors
from multigrad.optimizers.driver import Limits, Result, drive
from multigrad.optimizers.epochs import Epochs
from multigrad.optimizers.flat import weights_of
from multigrad.optimizers.method import Method
from multigrad.optimizers.model_objective import ModelObjective
from multigrad.optimizers.model_survey import Survey
from multigrad.optimizers.runs import AppliedRun, MethodRun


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
    curvature. Dropout masks and the layers' state are held fixed throughout.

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
    dtypes = [model.variable_dtype, *(weight.dtype for weight in model.trainable_weights)]
    data = to_tensors((x, y, sample_weight), dtypes)
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    replicas = plugin().replicas
    with replicas.of_model(model) as replica_count:
        sample = nests.map_leaves(lambda leaf: leaf[: batch_size or None], data)
        objective = _objective_for(model, sample)
        replicas.start_equal(model)  # First, as an optimizer's state may start from the weights.
        if not optimizer.built:
            model.optimizer.build(objective.weights)
    weights, packing = objective.weights, objective.packing
    if list(map(id, weights_of(optimizer))) != list(map(id, weights)):
        raise ValueError("The trainable weights have changed. Compile with a new optimizer.")

    model.stop_training = False
    fixed = [*weights, *objective.survey.constants]
    epochs = Epochs(model, callbacks, limits.max_iterations, fixed)
    epochs.listeners.on_train_begin()  # It may load weights, so they are read after it.
    with replicas.of_model(model):
        objective.load(data, batch_size, replica_count)
    run: MethodRun | AppliedRun = (
        MethodRun(optimizer, optimizer._read_state(), weights)
        if isinstance(optimizer, Method)
        else AppliedRun(optimizer, weights)
    )
    result = Result(packing.join([_within_constraint(weight) for weight in weights]))

    def show() -> None:
        plugin().assign(weights, packing.split_and_cast(result.x.copy()))
        if isinstance(run, MethodRun):
            optimizer._write_state(optimizer.initial_state(result.x) if run.is_torn else run.state)
        if result.nit:
            objective.update_batch_statistics(result.x)

    def before_step() -> None:
        if callbacks:
            epochs.begin(result.nit)
            if isinstance(run, MethodRun):
                run.read_learning_rate()

    def on_step() -> bool:
        if callbacks:
            show()
            epochs.end(result.nit - 1, result.fun)
        return model.stop_training

    try:
        drive(run, objective, result, limits, on_step, before_step)
    finally:
        show()
        objective.chunks = []
    epochs.listeners.on_train_end({"loss": result.fun})
    pairs = zip(packing.split(result.x), packing.dtypes, strict=True)
    result.x = [part.astype(dtype) for part, dtype in pairs]
    return result


def _within_constraint(weight: keras.Variable) -> np.ndarray:
    """A start outside could stay the best point for good."""
    if weight.constraint is None:
        return weight.numpy()
    return keras.ops.convert_to_numpy(weight.constraint(plugin().read(weight)))


def _objective_for(model: keras.Model, sample: Any) -> ModelObjective:
    """Each `compile` makes a new loss tracker, so that is where its objective is kept."""
    tracker = model._loss_tracker  # A model may leave it out of `metrics`.
    known = vars(tracker).get("_multigrad_objective", Untracked(None)).value
    if known and list(map(id, known.weights)) == list(map(id, model.trainable_variables)):
        return known
    objective = ModelObjective(model, Survey(model, sample))
    vars(tracker)["_multigrad_objective"] = Untracked(objective)
    return objective
