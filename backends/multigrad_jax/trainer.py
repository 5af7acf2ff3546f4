"""Keras's JAX trainer empties the variables while it runs, and keeps their values to itself."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from multigrad.extend import Plugin
from multigrad.extend._bundled import OwnStep, running_loops

from multigrad_jax.held_state import put_back, rescue_weights
from multigrad_jax.host_primitive import has_host_call
from multigrad_jax.own_steps import StepFunction
from multigrad_jax.versions import take_execution

_SYNC = (
    "state_sync" if hasattr(keras.Model, "state_sync") else "jax_state_sync"
)  # Before Keras 3.16.


class JaxTrainer(Plugin):
    def sync_variables(self) -> None:
        for loop in running_loops():
            getattr(loop.model, _SYNC)()

    def rescue_weights(self) -> None:
        rescue_weights()

    def wait(self, result: Any) -> Any:
        return jax.block_until_ready(result)

    def guard_step(
        self, model: keras.Model, step: Callable[..., Any], variables: Sequence[keras.Variable]
    ) -> Callable[..., Any]:
        """Keras donates the state to a compiled step, which is what loses it in a failure."""

        def execute(state: Any, data: list[Any]) -> Any:
            return step(state, iter(data))

        undonated = jax.jit(execute)  # Only the outermost `jit` can donate.
        calls_host = False

        def run(state: Any, data: list[Any]) -> Any:
            nonlocal calls_host
            if model.run_eagerly or not model.jit_compile:
                return execute(state, data)
            if model.steps_per_execution > 1:  # Its last batches come in a list that `jit` refuses.
                return execute(_copy(state), data)
            calls_host = calls_host or has_host_call(undonated.trace(state, data).jaxpr)
            return (undonated if calls_host else execute)(state, data)

        def guarded(state: Any, batches: Iterator[Any]) -> Any:
            try:
                return self.wait(run(state, take_execution(model, batches)))
            except BaseException as error:
                if not self.is_end_of_data(error):
                    put_back(model, state)
                    model._jax_state = None  # Or Keras would write older values over those.
                raise

        return guarded

    def step_function(self, step: OwnStep, make: Callable[..., Any]) -> Callable[..., Any]:
        return StepFunction(step)


_copy = jax.jit(functools.partial(jax.tree.map, jax.numpy.copy))
