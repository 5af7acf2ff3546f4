"""Saves each layer's generators beside its weights, in a group that stock Keras never reads."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import hooks
from multigrad.base.keras_internals import with_portable_optimizers
from multigrad.engine.tensors import dtype_of


def _group(path: str) -> str:
    return f"{path}/multigrad_seeds".lstrip("/")


def _save(
    proceed: Callable[..., None], saveable: Any, weights_store: Any, *args: Any, **kwargs: Any
) -> None:
    is_new = id(saveable) not in kwargs["visited_saveables"]
    proceed(saveable, weights_store, *args, **kwargs)
    if is_new and weights_store and (generators := _generators(saveable)):
        # Each backend gives the state another dtype.
        states = np.stack([ops.convert_to_numpy(each.state) for each in generators]).astype("int64")
        weights_store.make(_group(kwargs["inner_path"]))["states"] = states


def _load(
    proceed: Callable[..., None], saveable: Any, weights_store: Any, *args: Any, **kwargs: Any
) -> None:
    proceed(saveable, weights_store, *args, **kwargs)
    if weights_store and (generators := _generators(saveable)):
        store = weights_store.get(_group(kwargs["inner_path"]))
        states = store["states"] if "states" in list(store.keys()) else ()
        for generator, state in zip(generators, states, strict=False):
            generator.state.assign(state.astype(dtype_of(generator.state)))


def _generators(saveable: Any) -> list[keras.random.SeedGenerator]:
    return saveable._seed_generators if isinstance(saveable, keras.Layer) else []


HANDLERS: dict[hooks.Hook, hooks.Handler] = {
    hooks.STATE_SAVES: _save,
    hooks.STATE_LOADS: _load,
    hooks.COMPILE_CONFIGS: lambda proceed, model: with_portable_optimizers(proceed(model)),
}
