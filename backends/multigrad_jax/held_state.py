"""Gives the variables back the values that Keras's JAX trainer holds for them."""

from collections.abc import Sequence

import keras
from multigrad.extend import Tensor
from multigrad.extend._bundled import running_loops


def rescue_weights() -> None:
    """A step that fails while being traced has not yet consumed the values. Put them back."""
    if (loop := next(running_loops(), None)) and (state := loop.local("state")):
        put_back(loop.model, state)


def put_back(model: keras.Model, state: Sequence[Sequence[Tensor]]) -> None:
    groups = [model.trainable_variables, model.non_trainable_variables]
    if len(state) == 4:
        groups.append(model.optimizer.variables)
    for variables, values in zip([*groups, model.metrics_variables], state, strict=False):
        if len(values) < len(variables):  # A first step has built more, and put these back itself.
            continue
        for variable, value in zip(variables, values, strict=False):
            if not value.is_deleted():
                variable._value = value  # `assign` would only reach the step's stateless scope.
