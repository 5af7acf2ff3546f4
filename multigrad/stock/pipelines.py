"""Gives a preprocessing layer the same numbers in a `tf.data` pipeline on every backend.

There it runs on TensorFlow's backend. Unless that is the active one, no other hook reaches it.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from multigrad.base import hooks
from multigrad.engine.plugin import plugin_name
from multigrad.random.libraries import BackendLibrary
from multigrad.stock import draws, images, warps


def _look_up(proceed: Callable[..., Any], backend: Any, name: str) -> Any:
    found = proceed(backend, name)
    if name not in ("random", "ops") or backend.name == plugin_name():
        return found
    ops = BackendLibrary(proceed(backend, "ops"))
    if name == "ops":
        return _with(found, image=_mended_images(found.image, ops))
    return _with(found, **draws.bound_to(ops))


def _mended_images(module: Any, ops: BackendLibrary) -> Any:
    """Returns the image module with those repairs that change a value by more than rounding."""
    repairs = warps.affine_transform, warps.elastic_transform, images.resize
    bound = {
        f.__name__: functools.partial(f, getattr(module, f.__name__), ops=ops) for f in repairs
    }
    return _with(module, **bound)


def _with(module: Any, **members: Any) -> Any:
    return types.SimpleNamespace(**vars(module) | members)


def _own_generator(proceed: Callable[..., Any], layer: Any, backend: str | None = None) -> Any:
    """Gives a layer its own generator in `tf.data` too. `keras_seed` then finds that generator's twin."""
    return proceed(layer)


HANDLERS: dict[hooks.Hook, hooks.Handler] = {
    hooks.PIPELINE_BACKENDS: _look_up,
    hooks.PIPELINE_SEEDS: _own_generator,
}
