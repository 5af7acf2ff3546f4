"""Trains a compiled model on all of its data at once."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from multigrad.base import nests
from multigrad.base.arguments import is_count
from multigrad.base.keras_internals import Untracked, loss_tracker, weights_of
from multigrad.callbacks import ResetStates
from multigrad.drivers.epochs import Epochs
from multigrad.drivers.loop import Limits, drive
from multigrad.drivers.model_objective import ModelObjective
from multigrad.drivers.runs import run_for
from multigrad.drivers.survey import LossDependencies
from multigrad.engine.plugin import plugin
from multigrad.optimizers.result import Result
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
    optimizer = unwrapped(model.optimizer)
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
    fixed = [*weights, *objective.dependencies.constants]
    epochs = Epochs(model, callbacks, limits.max_iterations, fixed)
    epochs.listeners.on_train_begin()  # It may load weights, so they are read after it.
    with replicas.of_model(model):
        objective.load(data, batch_size, replica_count)
    result = Result(packing.join([_within_constraint(weight) for weight in weights]))
    run = run_for(optimizer, result.x, packing, weights)

    def put_best_in_model() -> None:
        plugin().assign(weights, packing.split_and_cast(result.x.copy()))
        run.store(result.x)
        if result.nit:
            objective.update_batch_statistics(result.x)

    def before_step() -> None:
        if callbacks:
            epochs.begin(result.nit)
            run.refresh()

    def on_step() -> bool:
        if callbacks:
            put_best_in_model()
            epochs.end(result.nit - 1, result.fun)
        return model.stop_training

    try:
        drive(run, objective, result, limits, on_step, before_step)
    finally:
        put_best_in_model()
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
    tracker = loss_tracker(model)
    known = vars(tracker).get("_multigrad_objective", Untracked(None)).value
    if known and list(map(id, known.weights)) == list(map(id, model.trainable_variables)):
        return known
    objective = ModelObjective(model, LossDependencies(model, sample))
    vars(tracker)["_multigrad_objective"] = Untracked(objective)
    return objective
