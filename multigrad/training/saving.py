"""What Keras leaves out when it saves a model with several optimizers."""

import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import saving
from multigrad.base.keras_internals import Functional, Saveable, Untracked, weights_of
from multigrad.engine.tensors import dtype_of
from multigrad.variables.models import build_on_weights, optimizers_of

_BUILT_ON, _SEEDS = "multigrad_optimizers", "multigrad_seeds"


class RunRecord(Saveable):
    """Saves what each of a model's optimizers was built on, and the model's seeds.

    Keras saves an optimizer's variables, but loads them only if it has been built already. The record has
    its own group in the file, which a plain `keras.Model` passes over.
    """

    PLACE = "@multigrad"  # Keras goes through a model's attributes in the order of their names.

    def __init__(self, model: keras.Model) -> None:
        self._model = Untracked(model)

    def save_own_variables(self, store: Any) -> None:
        model = self._model.value
        seeds = [ops.convert_to_numpy(seed).astype("int64") for seed in _seeds_of(model)]
        for key, value in saving.versioned({_BUILT_ON: _built_on(model), _SEEDS: seeds}).items():
            store[key] = np.asarray(value)

    def save_if_needed_early(self, store: Any) -> None:
        """Also saves the record in the model's own `store`, if its layers hold built optimizers.

        A functional model's layers are loaded before its attributes, but after that store.
        """
        model = self._model.value
        in_layers = (each for layer in model.layers for each in optimizers_of(layer).values())
        if isinstance(model, (Functional, keras.Sequential)) and any(x.built for x in in_layers):
            self.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        """Builds the optimizers and restores the seeds. A plain Keras model's file has no record."""
        if not (record := saving.unversioned(saving.split_store(store)[1])):
            return
        _build_optimizers(self._model.value, record[_BUILT_ON])
        for seed, value in zip(_seeds_of(self._model.value), record[_SEEDS], strict=True):
            seed.assign(np.asarray(value).astype(dtype_of(seed)))


def optimizers_as_tree(model: keras.Model, value_format: str) -> dict[str, Any]:
    """A branch of the state tree, with what the optimizers were built on and the held ones' values."""
    tree: dict[str, Any] = {_BUILT_ON: _built_on(model)}
    for key, variable in _held_variables(model).items():
        tree[key] = variable.numpy() if value_format == "numpy_array" else variable.value
    return tree


def load_optimizers(model: keras.Model, tree: Mapping[str, Any]) -> None:
    _build_optimizers(model, np.asarray(tree[_BUILT_ON], "uint8"))
    for key, variable in _held_variables(model).items():
        if key in tree:
            variable.assign(tree[key])


def _held_variables(model: keras.Model) -> dict[str, keras.Variable]:
    return {
        f"{place.encode().hex()}_{index}": variable  # The key becomes part of a file's name.
        for place, optimizer in optimizers_of(model).items()
        for index, variable in enumerate(optimizer.variables)
        if optimizer is not model.optimizer
    }


def _built_on(model: keras.Model) -> np.ndarray:
    """Encodes as JSON bytes the positions, in `model.variables`, of each optimizer's weights."""
    position = {id(variable): index for index, variable in enumerate(model.variables)}
    built_on = {
        place: [position[id(weight)] for weight in weights_of(optimizer)]
        for place, optimizer in optimizers_of(model).items()
        if optimizer.built and all(id(weight) in position for weight in weights_of(optimizer))
    }
    return np.frombuffer(json.dumps(built_on).encode(), "uint8")


def _build_optimizers(model: keras.Model, built_on: np.ndarray) -> None:
    variables, optimizers = model.variables, optimizers_of(model)
    for place, positions in json.loads(bytes(built_on)).items():
        if (optimizer := optimizers.get(place)) is None:
            continue  # It is loaded without `compile`.
        if max(positions) >= len(variables):
            raise ValueError(
                f"The saved optimizer {place!r} was built on weights that the model lacks. Build its "
                "layers in `__init__` or `build`."
            )
        weights = [variables[position] for position in positions]
        if not optimizer.built:
            build_on_weights(optimizer, weights)
        elif list(map(id, weights_of(optimizer))) != list(map(id, weights)):
            raise ValueError(
                f"The optimizer {place!r} is built on other weights than the saved one was. Load "
                "before anything builds it."
            )


def _seeds_of(model: keras.Model) -> list[keras.Variable]:
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]
