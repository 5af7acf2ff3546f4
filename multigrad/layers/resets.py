"""Resets and preserves the state of every layer in a model."""

import contextlib
from collections.abc import Iterator

import keras
from multigrad.base.keras_internals import all_layers
from multigrad.base.stateless_trainer import sync_variables
from multigrad.layers.stateful import StatefulLayer
from multigrad.variables.snapshot import Snapshot


def reset_states(model: keras.Layer) -> None:
    """Resets each `StatefulLayer` and stateful Keras RNN in `model`, however deeply nested.

    A layer made with `resettable=False` is left alone.
    """
    for layer in _layers_with_state(model):
        layer.reset_state()


@contextlib.contextmanager
def preserve_states(model: keras.Layer) -> Iterator[None]:
    """A `with` block that puts the model's states back on exit: those that `reset_states` would reset."""
    snapshot = take_states(model)
    try:
        yield
    finally:
        restore_states(model, snapshot)


def take_states(model: keras.Layer) -> Snapshot:
    return Snapshot(
        variable
        for layer in _layers_with_state(model)
        for variable in keras.tree.flatten(
            layer._state_variables if isinstance(layer, StatefulLayer) else layer.states or []
        )
    )


def restore_states(model: keras.Layer, snapshot: Snapshot) -> None:
    reset_states(model)  # For the layers that were built meanwhile.
    snapshot.restore()


def _layers_with_state(model: keras.Layer) -> list[keras.Layer]:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer, not {model!r:.60}.")
    sync_variables()
    return [
        layer
        for layer in all_layers(model)
        if (isinstance(layer, StatefulLayer) and layer.resettable)
        or (isinstance(layer, keras.layers.RNN) and layer.stateful)
    ]
