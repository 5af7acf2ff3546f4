"""The layers that a view adds: one copy of a given layer for each thing that it rewrites."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
from multigrad.base.keras_internals import WithoutAutocast, all_layers, initialize_new_variables
from multigrad.base.stateless_trainer import sync_variables
from multigrad.engine.rule import Tensor
from multigrad.variables.compiled_code import made_outside
from multigrad.variables.scope import Scope, current_value
from multigrad.views.changes import Change, Kind, apply_to_weight


def policy_like(layer: keras.Layer) -> str:
    """The name of the layer's dtype policy, without any quantization."""
    is_mixed = layer.compute_dtype != layer.variable_dtype
    return f"mixed_{layer.compute_dtype}" if is_mixed else layer.variable_dtype


def objects_in(layer: keras.Layer) -> dict[str, Any]:
    """The user's classes and functions in the layer, as `custom_objects` for loading its config."""
    layers = all_layers(layer)
    values = [x for each in layers for x in vars(each).values() if not isinstance(x, keras.Layer)]
    found = [*map(type, layers), *(type(x) if hasattr(x, "get_config") else x for x in values)]
    own = (x for x in found if callable(x) and hasattr(x, "__name__"))
    return {
        x.__name__: x for x in own if not str(getattr(x, "__module__", "")).startswith("keras.")
    }


def part_for(value: Any, kind: Kind, target: Any, name: str, copy: int) -> Callable[..., Any]:
    """What rewrites one target: the function itself, or a copy of the layer in the target's dtype."""
    if isinstance(value, keras.layers.Lambda):  # Its config holds code, and it has no weights.
        if {"mask", "training"} & inspect.signature(value.function).parameters.keys():
            return value
        if value.arguments:
            return functools.partial(value.function, **value.arguments)
        return value.function
    if not isinstance(value, keras.Layer):
        return value
    if kind != "weights" and getattr(value, "is_for_weights", False):
        raise TypeError(f"`{kind}` got a `{type(value).__name__}`, which is only for `weights`.")
    if kind == "activations" and not value.built and type(value).build is not keras.Layer.build:
        raise TypeError(
            f"`activations` got a `{type(value).__name__}`, of which one copy would serve the whole model. "
            "For a copy after each layer, use `outputs`. To share one, build it first."
        )
    with keras.saving.custom_object_scope(objects_in(value)):
        part = type(value).from_config(_reseeded(value.get_config(), copy))
    part.name = name  # On torch, Keras tells a model's weights apart by their paths.
    if kind != "activations":
        with WithoutAutocast():
            policy = target.dtype if kind == "weights" else policy_like(target)
        for layer in all_layers(part):
            layer.dtype_policy = policy
    if kind == "weights" and getattr(value, "freezes_with_weight", False) and not target.trainable:
        part.trainable = False
    if value.weights:
        if not part.built:
            part.build_from_config(value.get_build_config())
        part.set_weights(value.get_weights())
    return part


def _reseeded(config: Any, copy: int) -> Any:
    """Gives each copy but the first other seeds, or all would draw the same numbers."""
    if isinstance(config, list):
        return [_reseeded(each, copy) for each in config]
    if not (copy and isinstance(config, dict)):
        return config
    config = {key: _reseeded(each, copy) for key, each in config.items()}
    if isinstance(config.get("seed"), int):
        config["seed"] = (config["seed"] + 1_000_003 * copy) % 2**31
    return config


def start(changes: Sequence[Change], first: int = 0) -> None:
    """Builds the layers that rewrite weights, from change number `first` on, and calls their `start_from`."""
    if any(each.kind == "weights" for each in changes[first:]):
        sync_variables()
        made_outside(_start, changes, first)


def _start(changes: Sequence[Change], first: int) -> None:
    initialize_new_variables()
    values: dict[int, Tensor] = {}
    with WithoutAutocast():
        for index, change in enumerate(changes):
            if change.kind != "weights":
                continue
            weight, part = change.target, change.function
            value = values[id(weight)] if id(weight) in values else current_value(weight)
            if index >= first and isinstance(part, keras.Layer):
                if not part.built:
                    part(keras.KerasTensor(weight.shape, weight.dtype))
                if hasattr(part, "start_from"):
                    part.start_from(keras.ops.stop_gradient(value))
            values[id(weight)] = Scope().run(apply_to_weight, change, value)
