"""Keras's JAX trainer empties the variables while it runs, and keeps their values to itself.

It offers no way from a layer to the model being run, so these look for it on the call stack.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import keras
from multigrad.extend._bundled import callers

_LOOPS = {
    inspect.unwrap(getattr(keras.Model, name)).__code__ for name in ("fit", "evaluate", "predict")
}


def _running() -> Iterator[dict[str, Any]]:
    """The local variables of each running loop, innermost first."""
    return (frame.f_locals for frame in callers() if frame.f_code in _LOOPS)


def sync_variables() -> None:
    for loop in _running():
        loop["self"].state_sync()


def rescue_weights() -> None:
    """A step that fails while being traced has not yet consumed the values. Put them back."""
    loop = next(_running(), {})
    if (state := loop.get("state")) is None:
        return
    model = loop["self"]
    groups = [model.trainable_variables, model.non_trainable_variables]
    if len(state) == 4:
        groups.append(model.optimizer.variables)
    for variables, values in zip([*groups, model.metrics_variables], state, strict=False):
        for variable, value in zip(variables, values, strict=True):
            if variable._value is None and not value.is_deleted():
                variable._value = value  # `assign` would only reach the step's stateless scope.
