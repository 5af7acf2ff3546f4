"""What differs between the versions of JAX and Keras that multigrad supports."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.experimental
import jax.extend.core
import keras

# JAX 0.8 moved it.
enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
# These came to `jax.extend.core` from `jax.core`.
_core = jax.extend.core if hasattr(jax.extend.core, "jaxprs_in_params") else jax.core
find_top_trace, jaxprs_in_params = _core.find_top_trace, _core.jaxprs_in_params


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def taking_zeros(pull: Any) -> Callable[[Sequence[Any]], Any]:
    """An older `jax.vjp` wraps its pullback in a check that refuses a symbolic zero."""
    if isinstance(pull, jax.tree_util.Partial):
        return lambda seeds: pull.args[0](*seeds)
    return pull


@functools.cache
def _stacks_batches() -> bool:
    """From Keras 3.16, the trainer stacks the batches of one execution, and compiles the step itself."""
    return takes(keras.Model._make_function, "out_shardings")


def trainer_function(
    model: keras.Model, step: Callable[..., Any], shardings: Any = None, concatenate: bool = False
) -> Callable[..., Any]:
    """What Keras's trainer makes of a step."""
    if _stacks_batches():
        return model._make_function(step, shardings, concatenate)
    if model.jit_compile and not model.run_eagerly:
        step = jax.jit(step, donate_argnums=0, out_shardings=shardings)
    return model._make_function(step, concatenate)


def take_execution(model: keras.Model, batches: Iterator[Any]) -> list[Any]:
    """Takes what one call of the trainer's function would take from its iterator."""
    further = 0 if _stacks_batches() else model.steps_per_execution - 1
    return [next(batches), *itertools.islice(batches, further)]
