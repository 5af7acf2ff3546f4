"""Runs a Keras model outside its trainer: its layers, its data and its loss."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import (
    Untracked,
    all_layers,
    compiled_loss,
    has_compiled_loss,
    takes_training,
)
from multigrad.base.mode import changed
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import Shard, as_on_one_device, can_gather_rows
from multigrad.engine.tensors import cast, is_float, is_tensor, widest
from multigrad.variables.scope import Scope

LOG_TOTALS = "_multigrad_log_totals"
_STOCK_MODULES = ("keras.", f"keras_{keras.config.backend()}.", "multigrad.training.")


def is_built(root: keras.Layer) -> bool:
    """Whether the layer and all layers within it are built."""
    return all(layer.built for layer in all_layers(root))


def build_on(model: keras.Model, x: Any) -> None:
    """Builds what is not built yet, without advancing any state."""
    if not is_built(model):
        Scope().run(model, x)


def outputs_of(model: keras.Model, x: Any, *, training: bool) -> Any:
    """Calls the model as Keras's steps do, which pass `training` only to a `call` that names it."""
    return model(x, training=training) if takes_training(model) else model(x)


def loss_of_model(
    model: keras.Model, x: Any, y: Any, sample_weight: Any, *, training: bool
) -> Tensor:
    # Keras passes `training` on to sublayers even if `call` does not name it.
    y_pred = model(x, training=training)
    with as_on_one_device():
        return compiled_loss(model, x, y, y_pred, sample_weight, training=training)


@contextlib.contextmanager
def step_on_replicas(model: keras.Model, data: Any, label: str) -> Iterator[Shard | None]:
    """A block in which a step's gradients by weights are those of the whole batch. It gives the shard."""
    replicas = plugin().replicas
    # torch's processes work together only when told to.
    with replicas.of_model(model) if replicas.position()[1] == 1 else contextlib.nullcontext():
        shard = Shard(nests.flatten(data)[0][0], label) if can_gather_rows() else None
        with changed(shard=shard), plugin().in_own_step(model):
            yield shard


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


def require_loss(
    compute_loss: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any
) -> Any:
    """Calls Keras's `compute_loss`, unless there is none to compute."""
    if not has_compiled_loss(model) and not model.losses:
        raise ValueError("No loss to compute. Provide a `loss` argument in `compile()`.")
    return compute_loss(model, *args, **kwargs)


def scales_loss(optimizer: keras.Optimizer) -> bool:
    return unwrapped(optimizer) is not optimizer or optimizer.loss_scale_factor not in (None, 1)


def unwrapped(optimizer: Any) -> Any:
    """The optimizer that takes the steps, without the `LossScaleOptimizer` that may be around it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def innermost(optimizer: Any) -> list[keras.optimizers.Optimizer]:
    """Returns the optimizers inside any `LossScaleOptimizer`, `SAM` or `MultiOptimizer`."""
    outer = unwrapped(optimizer)
    if isinstance(inner := getattr(outer, "inner", None), keras.optimizers.Optimizer):
        return innermost(inner)
    return list(getattr(outer, "optimizers", [outer]))


def compiled_optimizer(model: keras.Model) -> keras.optimizers.Optimizer:
    """Returns the model's optimizer. A model without one gets an idle SGD, which Keras's trainer needs."""
    if model.optimizer is None:
        model.optimizer = keras.optimizers.SGD()
    return model.optimizer


def build_optimizer(model: keras.Model) -> None:
    """Builds the optimizer before the first step, so that a snapshot includes its variables.

    An own step builds its optimizer itself, since it may give it other weights.
    """
    is_due = model.optimizer is not None and not model.optimizer.built and not has_own_step(model)
    if is_due and model.trainable_variables and is_built(model):
        model.optimizer.build(model.trainable_variables)


def build_on_weights(optimizer: keras.optimizers.Optimizer, weights: list[keras.Variable]) -> None:
    """Builds the optimizer as its first `apply` would, bypassing any `build` set on the instance."""
    with keras.name_scope(optimizer.name, caller=optimizer):
        type(optimizer).build(optimizer, weights)
    optimizer.built = True


def optimizers_of(model: keras.Model) -> dict[str, keras.optimizers.Optimizer]:
    """Returns the optimizers that the model and its layers hold in attributes, by their paths."""
    found: dict[int, tuple[str, keras.optimizers.Optimizer]] = {}
    for index, layer in enumerate(all_layers(model)):
        for name, value in sorted(vars(layer).items()):
            is_nest = isinstance(value, (list, tuple, dict)) and not name.startswith("_self_")
            leaves, structure = nests.flatten(value) if is_nest else ([value], nests.LEAF)
            for position, leaf in enumerate(leaves):
                if isinstance(leaf, keras.optimizers.Optimizer):
                    place = nests.paths(structure, name)[position]
                    found.setdefault(id(leaf), (f"{index}.{place}" if index else place, leaf))
    return dict(found.values())


def stepping_optimizers(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    """The `innermost` of all the model's optimizers, each once."""
    parts = (each for outer in optimizers_of(model).values() for each in innermost(outer))
    return list({id(each): each for each in parts}.values())


def log_totals(model: keras.Model) -> dict[tuple[str, ...], keras.Variable]:
    """By the names of some logs of an own step, the variable that adds them up."""
    return vars(model).get(LOG_TOTALS, Untracked({})).value


def variables_of_run(model: keras.Model) -> list[keras.Variable]:
    """Returns every variable that a step of the model may change, each once."""
    held = [variable for each in optimizers_of(model).values() for variable in each.variables]
    recurrent = (each for each in all_layers(model) if isinstance(each, keras.layers.RNN))
    unlisted = [*nests.flatten([each.states for each in recurrent])[0], *log_totals(model).values()]
    variables = [*model.variables, *model.metrics_variables, *held, *unlisted]
    return list({id(variable): variable for variable in variables}.values())


def has_own_step(model: keras.Model, kind: str = "train") -> bool:
    """Whether a class of the model overrides its step of that kind."""
    steps = [
        vars(cls)[name] for cls in type(model).__mro__ if (name := f"{kind}_step") in vars(cls)
    ]
    return not all(step.__module__.startswith(_STOCK_MODULES) for step in steps)
