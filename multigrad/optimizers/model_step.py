"""Keras's training step, written once for every backend.

A `multigrad.Model` inherits it. In any other model it stands in for Keras's own while the optimizer looks
again, since that one keeps its loss function to itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.hooks import STOCK_STEPS
from multigrad.base.keras_internals import compiled_loss, loss_tracker
from multigrad.base.stateless_trainer import IS_STATELESS, State, variables_in_state
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import Tensor
from multigrad.optimizers.looks import looks_again
from multigrad.optimizers.minimizing import descend
from multigrad.variables.compiled_code import run_as_compiled
from multigrad.variables.functional import run_on_groups
from multigrad.variables.models import outputs_of, row_count, step_on_replicas
from multigrad.variables.scope import Scope


def train_step(model: keras.Model, data: Any, is_watched: bool = True) -> dict[str, Tensor]:
    """Trains on one batch. Without `is_watched`, a layer may cut its gradient unseen, as under Keras."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

    def loss_and_outputs() -> tuple[Tensor, Any]:
        y_pred = outputs_of(model, x, training=True)
        return compiled_loss(model, x, y, y_pred, sample_weight, training=True), y_pred

    loss, y_pred = descend(model.optimizer, loss_and_outputs, model.trainable_weights, is_watched)
    loss_tracker(model).update_state(loss, sample_weight=row_count(x))
    return model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)


@functools.cache
def replace_stock_steps() -> None:
    """Installs the hook that replaces Keras's `train_step` in each model whose optimizer looks again."""
    STOCK_STEPS.always(_choose_step)


def _choose_step(stock: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    if not looks_again(model.optimizer):
        return stock(model, *args, **kwargs)
    return run_as_written(_stateless_step if IS_STATELESS else _step, model, *args, **kwargs)


def _step(model: keras.Model, data: Any) -> dict[str, Tensor]:
    if not model.optimizer.built:  # TensorFlow's trainer leaves the layers to the first step too.
        x = keras.utils.unpack_x_y_sample_weight(data)[0]
        Scope().run(outputs_of, model, x, training=True)
    if not plugin().replicas.splits_batch():
        return train_step(model, data, is_watched=False)
    _require_mean_over_rows(model)
    with step_on_replicas(model, data, _label_of(model)):
        return train_step(model, data, is_watched=False)


def _require_mean_over_rows(model: keras.Model) -> None:
    for loss in nests.flatten(model.loss)[0]:
        if (reduction := getattr(loss, "reduction", None)) in ("sum", "mean_with_sample_weight"):
            raise RefusedValue.of(
                "replicas",
                f"{_label_of(model)} averages the replicas' losses, which is wrong for a loss with "
                f"`reduction={reduction!r}`. Use a mean over rows, or `multigrad.fit_full_batch`.",
            )


def _label_of(model: keras.Model) -> str:
    return f"The training step of {model.name!r}"


def _stateless_step(model: keras.Model, state: State, data: Any) -> tuple[dict[str, Tensor], State]:
    groups, label = variables_in_state(model), _label_of(model)
    if type(model).compute_loss_and_updates is not keras.Model.compute_loss_and_updates:
        raise RefusedValue.of(
            "step",
            f"{label} must evaluate the loss again, which it can't do through a `compute_loss_and_updates` "
            "of your own. Override `compute_loss`, or call `optimizer.minimize` in a `multigrad.Model`.",
        )
    return run_on_groups(
        functools.partial(run_as_compiled, label, None, _step, model, data),
        groups,
        state,
        lambda path: (
            f"{label} assigns {path!r}, which the model doesn't list, so this backend's trainer would "
            "drop the new value. Make that variable or seed generator an attribute of a layer. For a "
            "stateful RNN, call `multigrad.portable` first."
        ),
    )
