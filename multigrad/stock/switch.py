"""Turns the changes to Keras on, and off again."""

import contextlib
import gc
import random
import warnings
import weakref
from typing import Any

import keras
import numpy as np
from multigrad.base.arguments import is_count
from multigrad.base.errors import Unsupported
from multigrad.base.hooks import Handler, Hook
from multigrad.base.keras_internals import KERAS_STATE, own_weights
from multigrad.base.versions import KERAS_VERSION
from multigrad.engine.plugin import plugin
from multigrad.stock import draws, passes, pipelines, saving, trainers
from multigrad.stock.repairs import needed_repairs

_SEEDED = (keras.Layer, keras.random.SeedGenerator, keras.initializers.Initializer)
_accounted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_open: list[contextlib.ExitStack] = []


def portable(seed: int = 0) -> contextlib.AbstractContextManager[Any]:
    """Makes stock Keras give the same run on every backend, from here on and on every thread.

    It does what `keras.utils.set_random_seed` does. It also replaces Keras's draws and its shuffling, and
    gives all backends the same gradients at kinks and ties. Call it before you make any layer. As a
    `with` block, it undoes itself at the end.
    """
    if not is_count(seed, 0) or seed >= 2**31:
        raise ValueError(f"`seed` must be an integer from 0 to 2**31 - 1, not {seed!r}.")
    if KERAS_VERSION < (3, 16):
        raise Unsupported.of(
            "version",
            "`multigrad.portable` needs Keras 3.16 or later. In an older one, many more ops differ between "
            "the backends, among them pools and transposed convolutions. Upgrade, or use `multigrad.random`.",
        )
    handlers = _handlers(int(seed))
    earlier = _alive()
    if not _open:
        _warn_if_late(earlier)
    _drop_compiled_steps(earlier)
    _open.append(undo := contextlib.ExitStack())
    undo.callback(_close, undo, [weakref.ref(each) for each in earlier])
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.enter_context(plugin().setting("repeatable"))
    for name in ("global_random_seed", "global_seed_generator"):
        undo.callback(
            KERAS_STATE.set_global_attribute, name, KERAS_STATE.get_global_attribute(name)
        )
    keras.utils.set_random_seed(int(seed))
    for hook, handler in handlers.items():
        undo.enter_context(hook.everywhere(handler))
    return undo


def _handlers(seed: int) -> dict[Hook, Handler]:
    parts = [each.HANDLERS for each in (draws, pipelines, saving, trainers)]
    parts += passes.handlers(seed), needed_repairs()
    return {hook: handler for part in parts for hook, handler in part.items()}


def _close(undo: contextlib.ExitStack, earlier: list[weakref.ref[Any]]) -> None:
    _open.remove(undo)
    alive, old = _alive(), {id(each()) for each in earlier}
    _accounted.update({id(each): each for each in alive if id(each) not in old})
    _drop_compiled_steps(alive)


def _alive() -> list[Any]:
    """Keras keeps no list of its layers, and importing multigrad must not start one."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _SEEDED)}
    return [each for each in objects if type(each) in kinds] if kinds else []


def _drop_compiled_steps(objects: list[Any]) -> None:
    """A step that was compiled on one side of the change would keep that side's numbers."""
    for each in objects:
        for name in ("train_function", "test_function", "predict_function"):
            if isinstance(each, keras.Model) and getattr(each, name, None) is not None:
                setattr(each, name, None)


def _warn_if_late(objects: list[Any]) -> None:
    """It can't refuse: such a layer may play no part in the run, or have its weights from a file."""
    early = [weakref.ref(x) for x in objects if id(x) not in _accounted and _has_drawn(x)]
    if early:
        objects.clear()
        gc.collect()  # A layer that was dropped lives on in its cycles until then.
        objects += _alive()
    found = [each for each in (ref() for ref in early) if each is not None]
    if found:
        first = min(found, key=lambda each: not isinstance(each, keras.Layer))
        name = f" {first.name!r}" if hasattr(first, "name") else ""
        warnings.warn(
            f"`multigrad.portable` comes too late for the {type(first).__name__}{name}, which has drawn "
            "its weights or its seed already. A run that uses it will differ between the backends. Call "
            "`multigrad.portable` before you make or load any layer, initializer or SeedGenerator, and "
            "before you draw from `keras.random`.",
            stacklevel=3,
        )


def _has_drawn(thing: Any) -> bool:
    if isinstance(thing, keras.Layer):
        return "_trainable_variables" in vars(thing) and bool(own_weights(thing))
    return any(vars(thing).get(name, 0) is None for name in ("_init_seed", "_initial_seed"))
