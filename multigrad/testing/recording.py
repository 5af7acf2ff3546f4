"""Marks values for `multigrad compare`. In a plain run, nothing here does anything."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.frames import calling_frame
from multigrad.base.keras_internals import all_layers
from multigrad.base.mode import mode
from multigrad.base.stateless_trainer import sync_variables
from multigrad.compare import records
from multigrad.engine.plugin import plugin_name
from multigrad.engine.tensors import cast, is_float, is_tensor
from multigrad.transforms.places import enclosure_since, input_of
from multigrad.transforms.reverse import for_gradients, linearize
from multigrad.transforms.taps import Taps
from multigrad.variables.functional import functional
from multigrad.variables.models import build_on, loss_of_model, to_tensors
from multigrad.variables.visits import Side, Stage, Visit, run_rewired

# Taken out of the environment, so that a process started by the script does not write here too.
_folder = os.environ.pop(records.FOLDER_VARIABLE, None)
_indices = itertools.count()


def record(name: str, value: Any) -> None:
    """Marks a number, array, tensor, variable or nest of them for `multigrad compare`.

    In a plain run, the call does nothing. Values that a forked child records count too, but not those of a
    newly started process.
    """
    if _folder is not None:
        _record(Path(_folder), name, value)


def record_fit(name: str, model: keras.Model, history: dict[str, Any]) -> None:
    """Records a history and the last weights, for a script that records nothing itself."""
    assert _folder is not None
    (folder := Path(_folder, records.FITS)).mkdir(exist_ok=True)
    for metric, values in history.items():
        _record(folder, f"{name}: {metric}", values)
    owners = _owners(model)
    for weight in model.weights:
        _record(folder, f"{name}: {owners[id(weight)].name}/{weight.name}", weight)


def _owners(model: keras.Model) -> dict[int, keras.Layer]:
    return {id(weight): layer for layer in all_layers(model) for weight in layer.weights}


def _record(folder: Path, name: str, value: Any) -> None:
    if not nests.flatten(value)[0]:
        raise TypeError(f"Can't record {name!r}, which is {value!r}. Record real numbers.")
    sync_variables()
    if isinstance(value, (list, tuple)) and all(
        isinstance(x, (int, float, np.number)) for x in value
    ):
        value = np.array(value)
    leaves, structure = nests.flatten(value)
    for path, leaf in zip(nests.paths(structure, name), leaves, strict=True):
        try:
            array = np.asarray(ops.convert_to_numpy(leaf) if is_tensor(leaf) else leaf)
        except Exception as error:
            raise TypeError(
                f"Can't record {path!r} inside compiled code or `keras.remat`. Record it outside."
            ) from error
        array = array.astype("float32") if array.dtype.name == "bfloat16" else array
        array = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        if array.dtype.kind not in "biuf":
            raise TypeError(f"Can't record {path!r}, which is {leaf!r:.60}. Record real numbers.")
        records.write(folder, next(_indices), path, array, plugin_name())


def record_model(model: keras.Model, x: Any, y: Any = None, *, training: bool = False) -> None:
    """Marks each layer's weights, state, output and gradients on one batch for `multigrad compare`.

    The values come in the order computed, so the first one that differs points to the layer at fault. The
    model is not changed. Trainable torch modules are refused, and on TensorFlow and torch so are weights
    inside `keras.remat`.

    Args:
        model: Any Keras model.
        x: One batch of inputs.
        y: The targets for the compiled loss. Without that loss, a seeded mean of the outputs stands in.
        training: Passed to the model's call.
    """
    if _folder is None:
        return
    sync_variables()
    if y is not None and not model.compiled:
        raise ValueError("record_model got `y`, but the model has no loss. Compile it first.")
    x, y = to_tensors((x, y), [model.variable_dtype])
    build_on(model, x)
    owners = _owners(model)
    label = {id(weight): f"{owners[id(weight)].name}/{weight.name}" for weight in model.weights}
    for weight in model.weights:
        record(label[id(weight)], weight)

    def run_model() -> Any:
        if model.compiled and (y is not None or model.loss is None):
            return loss_of_model(model, x, y, None, training=training)
        outputs = nests.flatten(model(x, training=training))[0]
        # A plain sum of probabilities would be a constant, with no gradient to compare.
        random = np.random.default_rng(0)
        weights = [cast(random.uniform(-1, 1, tuple(each.shape)), "float32") for each in outputs]
        pairs = zip(outputs, weights, strict=True)
        return sum(ops.mean(ops.cast(each, "float32") * weight) for each, weight in pairs)

    fixed, trained = model.non_trainable_variables, model.trainable_variables
    pure = functional(run_model, [*fixed, *trained], differentiated_by="record_model")
    constants, values = ([each.value for each in group] for group in (fixed, trained))
    (loss, scope), calls = _recording_outputs(model, lambda: pure([*constants, *values]))
    for weight in model.non_trainable_weights:
        record(f"{label[id(weight)]} after the call", scope.get_current_value(weight))
    record("loss", loss)

    tapped = {id(layer): layer for layer, takes_floats in calls if takes_floats}
    taps = Taps([input_of(layer, "all") for layer in tapped.values()])

    def loss_of(values: Sequence[Any], anchor: Any) -> Any:
        return taps.run(lambda: pure([*constants, *values])[0], anchor)

    (loss, inputs), pull = linearize(loss_of, [values, taps.anchor()])
    (by_weight, _), by_place = taps.pull(for_gradients(pull), (ops.ones_like(loss), None), inputs)
    pending, by_input = (
        list(zip(trained, by_weight, strict=True)),
        dict(zip(tapped, by_place, strict=True)),
    )
    for layer, _ in reversed(calls):
        for weight, each in pending:
            if owners[id(weight)] is layer:
                record(f"{label[id(weight)]} gradient", each)
        pending = [pair for pair in pending if owners[id(pair[0])] is not layer]
        if id(layer) in tapped and nests.flatten(gradient := by_input[id(layer)].pop())[0]:
            record(f"{layer.name} input gradient", gradient)
    for weight, each in pending:
        record(f"{label[id(weight)]} gradient", each)


def _recording_outputs(
    model: keras.Layer, run: Callable[[], Any]
) -> tuple[Any, list[tuple[keras.Layer, bool]]]:
    """Returns `run()`, and for each call its layer and whether that got floats.

    It leaves out models, which only pass values on, and layers that run inside a loop or an op.
    """
    calls: list[tuple[keras.Layer, bool]] = []
    entry, depth, enclosed = calling_frame(), len(mode().enclosures), set()

    def on_input(layer: keras.Layer, value: Any) -> Any:
        if enclosure_since(entry, depth):
            enclosed.add(id(layer))
        leaves = nests.flatten(value)[0]
        calls.append((layer, any(is_tensor(x) and is_float(ops.dtype(x)) for x in leaves)))
        return value

    def on_output(layer: keras.Layer, value: Any) -> Any:
        if id(layer) not in enclosed:
            record(f"{layer.name} output", value)
        return value

    sides: dict[Side, Callable[..., Any]] = {"input": on_input, "output": on_output}
    visits = [
        Visit(layer, side, Stage.CAPTURE, functools.partial(note, layer))
        for layer in all_layers(model)
        if not isinstance(layer, keras.Model)
        for side, note in sides.items()
    ]
    return run_rewired(run, "places", visits), [x for x in calls if id(x[0]) not in enclosed]
