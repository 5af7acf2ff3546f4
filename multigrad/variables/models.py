"""Runs a Keras model outside its trainer: its layers, its data and its loss."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import all_layers
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import as_on_one_device
from multigrad.engine.tensors import cast, is_float, is_tensor, widest


def build_on(model: keras.Model, x: Any) -> None:
    """Builds what is not built yet, without advancing any state."""
    if not all(layer.built for layer in all_layers(model)):
        with keras.StatelessScope():
            model(x)


def loss_of_model(
    model: keras.Model, x: Any, y: Any, sample_weight: Any, *, training: bool
) -> Tensor:
    # Keras passes `training` on to sublayers even if `call` does not name it.
    y_pred = model(x, training=training)
    takes_training = "training" in inspect.signature(model.compute_loss).parameters
    with as_on_one_device():
        return model.compute_loss(
            x, y, y_pred, sample_weight, **({"training": training} if takes_training else {})
        )


def to_tensors(data: Any, dtypes: Sequence[str]) -> Any:
    """Converts (x, y, sample_weight), with floats wide enough for weights of these dtypes."""
    floats = widest([keras.config.floatx(), *dtypes])

    def convert(leaf: Any) -> Tensor:
        if not hasattr(leaf, "shape") or not len(leaf.shape):
            raise TypeError(
                f"`x`, `y` and `sample_weight` hold arrays or tensors with rows, not {leaf!r:.60}. "
                "Use np.asarray."
            )
        leaf = leaf if is_tensor(leaf) else np.asarray(leaf)
        return cast(leaf, floats) if is_float(ops.dtype(leaf)) else ops.convert_to_tensor(leaf)

    tensors = nests.map_leaves(convert, data)
    counts = {leaf.shape[0] for leaf in nests.flatten(tensors)[0]}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"`x`, `y` and `sample_weight` need the same number of rows, and have {sorted(counts)}."
        )
    return tensors


def row_count(data: Any) -> Any:
    return ops.shape(nests.flatten(data)[0][0])[0]


def unwrapped(optimizer: Any) -> Any:
    """The optimizer that takes the steps, without the `LossScaleOptimizer` that may be around it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def build_optimizer(model: keras.Model) -> None:
    """TensorFlow's trainer leaves that to the first step, when it is too late for a snapshot."""
    is_due = model.optimizer is not None and not model.optimizer.built
    if is_due and model.trainable_variables and all(each.built for each in all_layers(model)):
        model.optimizer.build(model.trainable_variables)


def variables_of_run(model: keras.Model, with_optimizer: bool = True) -> list[keras.Variable]:
    """All that a step may change."""
    optimizer = getattr(model, "optimizer", None) if with_optimizer else None
    return [*model.variables, *model.metrics_variables, *getattr(optimizer, "variables", [])]
