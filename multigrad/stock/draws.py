"""Sends the draws of `keras.random` to `multigrad.random`."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import keras
from multigrad import random
from multigrad.base import hooks
from multigrad.base.arguments import is_count
from multigrad.base.keras_internals import global_seed_generator
from multigrad.engine.plugin import run_as_written
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_tensor
from multigrad.random.dropout import dropped, start_of_own_rows
from multigrad.random.libraries import Library
from multigrad.random.parameters import checked_shape, require
from multigrad.random.streams import KerasSeed, Stream
from multigrad.stock.seeds import keras_seed
from multigrad.variables.compiled_code import made_outside
from multigrad.variables.scope import without_idle_masks


def _dropout(inputs: Tensor, rate: Any, noise_shape: Any = None, *, seed: KerasSeed) -> Tensor:
    ops = seed.ops
    require("rate", rate, (), lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
    inputs = ops.convert_to_tensor(inputs, dtype_of(inputs) if is_tensor(inputs) else None)
    if isinstance(rate, numbers.Real) and rate in (0, 1):
        return ops.zeros_like(inputs) if rate else inputs
    shape, start = tuple(ops.shape(inputs)), None
    if noise_shape is not None:
        shape = checked_shape([shape[i] if x is None else x for i, x in enumerate(noise_shape)])
        sizes = zip(shape[::-1], inputs.shape[::-1], strict=False)
        is_larger = any(is_count(a, 2) and b is not None and a != b for a, b in sizes)
        if is_larger or len(shape) > len(inputs.shape):
            raise ValueError(f"`noise_shape` {shape} can't be broadcast to {tuple(inputs.shape)}.")
    elif shape and ops is keras.ops:
        start = start_of_own_rows(inputs, "Dropout")
    return dropped(inputs, rate, Stream(seed, shape, [rate], "Dropout", start))


_DRAWS: dict[str, Callable[..., Tensor]] = {
    name: _dropout if name == "dropout" else getattr(random, name) for name in hooks.DRAWS
}


def _draw(name: str, ops: Library, *args: Any, seed: Any = None, **kwargs: Any) -> Tensor:
    code = _DRAWS[name].__code__
    if len(args) > code.co_argcount:  # Keras's backends take the seed by position too.
        *args, seed = args  # type: ignore[assignment]
    return run_as_written(_DRAWS[name], *args, seed=keras_seed(seed, ops), **kwargs)


def _in_place_of(name: str) -> hooks.Handler:
    return lambda _, *args, **kwargs: _draw(name, keras.ops, *args, **kwargs)


def bound_to(ops: Library) -> dict[str, Callable[..., Tensor]]:
    """The functions of a backend's `random` module, for this library."""
    return {name: functools.partial(_draw, name, ops) for name in _DRAWS}


HANDLERS: dict[hooks.Hook, hooks.Handler] = {
    **{hook: _in_place_of(name) for name, hook in hooks.DRAWS.items()},
    hooks.AUGMIX_SAMPLES: lambda proceed, layer, data, **_: proceed(layer, data),
    hooks.GLOBAL_SEEDS: lambda _: made_outside(global_seed_generator),
    hooks.RNN_CALLS: without_idle_masks,
}
