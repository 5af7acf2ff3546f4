"""Turns a view back into a plain model."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import keras
from multigrad.base.stateless_trainer import sync_variables
from multigrad.variables.scope import Scope
from multigrad.views.changes import Change, rewritten_weights
from multigrad.views.parts import objects_in


def baked(model: keras.Layer, changes: Sequence[Change], weights_only: bool) -> keras.Layer:
    others = [each for each in changes if each.kind != "weights"]
    if others and not weights_only:
        raise ValueError(
            f"A plain model can't hold this view's `{others[0].kind}`, such as {others[0].key}, and would "
            "compute something else. Save the view itself, or pass `weights_only=True`."
        )
    sync_variables()
    values = Scope().run(rewritten_weights, changes)
    copy = _copy_of(model)
    # All are assigned, since a file holds a LoRA layer's weights merged.
    for old, new in zip(model.weights, copy.weights, strict=True):
        new.assign(keras.ops.copy(values[id(old)][1] if id(old) in values else old.value))
    return copy


def _copy_of(model: keras.Layer) -> keras.Layer:
    """By way of a file, which unlike a config has vocabularies too. It holds only this process's code."""
    with tempfile.TemporaryDirectory() as folder:
        keras.saving.save_model(model, file := Path(folder, "model.keras"))
        try:
            return keras.saving.load_model(file, objects_in(model), compile=False, safe_mode=False)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"`bake` copies {model.name!r} by saving and loading it, and Keras can't load it. Give "
                "each custom layer a `get_config` that holds the arguments of its constructor."
            ) from error
