"""What Keras leaves out when it saves a model with several optimizers."""

import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import saving
from multigrad.base.keras_internals import weights_of
from multigrad.engine.tensors import dtype_of
from multigrad.variables.models import optimizers_of

_BUILT_ON, _SEEDS = "multigrad_optimizers", "multigrad_seeds"


def save_run(model: keras.Model, store: Any) -> None:
    """Keras saves an optimizer's variables, but loads them only if it has been built already."""
    position = {id(variable): index for index, variable in enumerate(model.variables)}
    built_on = {
        place: [position[id(weight)] for weight in weights_of(optimizer)]
        for place, optimizer in optimizers_of(model).items()
        if optimizer.built and all(id(weight) in position for weight in weights_of(optimizer))
    }
    seeds = [ops.convert_to_numpy(seed).astype("int64") for seed in _seeds_of(model)]
    extra = {
        _BUILT_ON: np.frombuffer(json.dumps(built_on).encode(), "uint8"),
        _SEEDS: np.array(seeds),
    }
    for key, value in saving.versioned(extra).items():
        store[key] = np.asarray(value)


def load_run(model: keras.Model, extra: Mapping[str, Any]) -> None:
    """Runs before Keras loads the model's attributes. A plain Keras model's file has no `extra`."""
    if not (extra := saving.unversioned(extra)):
        return
    variables, optimizers = model.variables, optimizers_of(model)
    for place, positions in json.loads(bytes(extra[_BUILT_ON])).items():
        if (optimizer := optimizers.get(place)) is None:
            continue  # It is loaded without `compile`.
        if max(positions) >= len(variables):
            raise ValueError(
                f"The saved optimizer {place!r} was built on weights that the model lacks. Build its "
                "layers in `__init__` or `build`."
            )
        weights = [variables[position] for position in positions]
        if not optimizer.built:
            optimizer.build(weights)
            optimizer.built = True
        elif list(map(id, weights_of(optimizer))) != list(map(id, weights)):
            raise ValueError(
                f"The optimizer {place!r} is built on other weights than the saved one was. Load "
                "before anything builds it."
            )
    for seed, value in zip(_seeds_of(model), extra[_SEEDS], strict=True):
        seed.assign(np.asarray(value).astype(dtype_of(seed)))


def _seeds_of(model: keras.Model) -> list[keras.Variable]:
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]
