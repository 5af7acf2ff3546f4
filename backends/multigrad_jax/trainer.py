"""Keras's JAX trainer empties the variables while it runs, and keeps their values to itself."""

from typing import Any

import jax
from multigrad.extend import Plugin
from multigrad.extend._bundled import running_loops


class JaxTrainer(Plugin):
    def sync_variables(self) -> None:
        for loop in running_loops():
            loop.model.state_sync()

    def rescue_weights(self) -> None:
        rescue_weights()

    def wait(self, result: Any) -> Any:
        return jax.block_until_ready(result)


def rescue_weights() -> None:
    """A step that fails while being traced has not yet consumed the values. Put them back."""
    loop = next(running_loops(), None)
    if loop is None or (state := loop.frame.f_locals.get("state")) is None:
        return
    model = loop.model
    groups = [model.trainable_variables, model.non_trainable_variables]
    if len(state) == 4:
        groups.append(model.optimizer.variables)
    for variables, values in zip([*groups, model.metrics_variables], state, strict=False):
        for variable, value in zip(variables, values, strict=True):
            if variable._value is None and not value.is_deleted():
                variable._value = value  # `assign` would only reach the step's stateless scope.
