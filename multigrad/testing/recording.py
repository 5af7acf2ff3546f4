"""Marks values for `multigrad compare`. In a plain run, nothing here does anything."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import all_layers
from multigrad.base.stateless_trainer import sync_variables
from multigrad.compare import records
from multigrad.engine.plugin import plugin_name
from multigrad.engine.tensors import cast, is_float, is_tensor
from multigrad.transforms.gradients import vjp
from multigrad.variables.functional import functional
from multigrad.variables.models import build_on, loss_of_model, to_tensors
from multigrad.variables.scope import Scope

# Taken out of the environment, so that a process started by the script does not write here too.
_folder = os.environ.pop(records.FOLDER_VARIABLE, None)
_indices = itertools.count()


def record(name: str, value: Any) -> None:
    """Marks a number, array, tensor, variable or nest of them for comparison across backends."""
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
    """Records each layer's weights, state, output and gradients on one batch, changing nothing.

    They come in the order computed, so the first divergence points at the layer at fault. The loss is
    the compiled one, or else a mean of the outputs with seeded weights.
    """
    if _folder is None:
        return
    sync_variables()
    if y is not None and not model.compiled:
        raise ValueError("record_model got `y`, but the model has no loss. Compile it first.")
    x, y = to_tensors((x, y), [model.variable_dtype])
    build_on(model, x)
    layers = _visible_layers(model)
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

    fixed = model.non_trainable_variables
    variables = [*fixed, *model.trainable_variables]
    pure = functional(run_model, variables, differentiated_by="record_model")

    def loss_of(values: Sequence[Any], wrap: Callable[..., Any]) -> tuple[Any, Scope]:
        with _intercepting(layers, wrap):
            return pure([*(each.value for each in fixed), *values])

    calls: list[keras.Layer] = []
    probes: list[Any] = []

    def watch(layer: keras.Layer, call: Callable[[Any], Any], inputs: Any) -> Any:
        calls.append(layer)
        probes.append(
            ops.zeros_like(inputs) if is_tensor(inputs) and is_float(ops.dtype(inputs)) else None
        )
        record(f"{layer.name} output", outputs := call(inputs))
        return outputs

    values = [variable.value for variable in model.trainable_variables]
    loss, scope = loss_of(values, watch)
    for weight in model.non_trainable_weights:
        record(f"{label[id(weight)]} after the call", scope.get_current_value(weight))
    record("loss", loss)

    def probed(values: Sequence[Any], probes: Sequence[Any]) -> Any:
        left = iter(probes)  # A zero added to each layer's input gets that input's gradient.
        return loss_of(values, lambda _, call, x: call(_plus(x, next(left))))[0]

    loss, pull = vjp(probed, values, probes)
    by_weight, by_input = pull(ops.ones_like(loss))
    pending = list(zip(model.trainable_variables, by_weight, strict=True))
    for layer, gradient in reversed(list(zip(calls, by_input, strict=True))):
        for weight, each in pending:
            if owners[id(weight)] is layer:
                record(f"{label[id(weight)]} gradient", each)
        pending = [pair for pair in pending if owners[id(pair[0])] is not layer]
        if gradient is not None:
            record(f"{layer.name} input gradient", gradient)
    for weight, each in pending:
        record(f"{label[id(weight)]} gradient", each)


def _plus(x: Any, probe: Any) -> Any:
    """Through a layer, since a bare sum would lose the mask that Keras ties to `x`."""
    if probe is None:
        return x
    return keras.layers.Activation(lambda x: x + probe, autocast=False, name="probe")(x)


def _visible_layers(model: keras.Layer) -> list[keras.Layer]:
    """Leaves out models, which only pass values on, and layers that run inside a traced loop."""
    loops = (keras.layers.RNN, keras.layers.TimeDistributed)
    layers = all_layers(model)
    hidden = {
        id(inner) for each in layers if isinstance(each, loops) for inner in all_layers(each)[1:]
    }
    return [each for each in layers if id(each) not in hidden and not isinstance(each, keras.Model)]


@contextlib.contextmanager
def _intercepting(layers: Sequence[keras.Layer], wrap: Callable[..., Any]) -> Iterator[None]:
    def intercepted(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not args:
                return wrap(layer, lambda _: call(**kwargs), None)
            return wrap(layer, lambda first: call(first, *args[1:], **kwargs), args[0])

        return wrapper

    for layer in layers:
        vars(layer)["call"] = intercepted(layer, layer.call)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["call"]
