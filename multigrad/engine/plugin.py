"""The whole contract, and the search for the plugin that fulfils it for Keras's backend."""

import contextlib
from importlib import metadata

import keras
from multigrad.engine.parts import (
    Autodiff,
    Compiler,
    HostCalls,
    Numerics,
    Tensors,
    Trainer,
    UnknownSizes,
    Variables,
)
from multigrad.engine.replicas import Replicas


class Plugin(Autodiff, HostCalls, Trainer, Variables, Tensors, Compiler, UnknownSizes, Numerics):
    """The verbs that multigrad needs from an engine."""

    replicas = Replicas()


GROUP = "multigrad.backends"
_active: Plugin | None = None


def plugin(user: str = "multigrad") -> Plugin:
    """Returns the active plugin. `user` names who needs it, for the error if there is none."""
    global _active
    if _active is None:
        _active = _load(user)
    return _active


def preload() -> None:
    """Loads the plugin now, so that no compiler has to trace the search.

    A failure is left for the first use to report: declaring ops needs no engine.
    """
    with contextlib.suppress(Exception):
        plugin()


def plugin_name() -> str:
    return keras.config.backend()


def _load(user: str) -> Plugin:
    name = plugin_name()
    entries = metadata.entry_points(group=GROUP)
    if name not in entries.names:
        remedy = (
            f"Set KERAS_BACKEND to one of {', '.join(sorted(entries.names))}, or install a package "
            f"with a {GROUP!r} entry point named {name!r}."
            if entries
            else "Plugins are found through package metadata: install multigrad-keras with pip."
        )
        raise RuntimeError(f"{user} has no plugin for the Keras backend {name!r}. {remedy}")
    return entries[name].load()()
