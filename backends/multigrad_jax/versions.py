"""What differs between the versions of JAX and Keras that multigrad supports."""

import inspect
from collections.abc import Callable, Sequence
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


def trainer_function(
    model: keras.Model, step: Callable[..., Any], shardings: Any = None, concatenate: bool = False
) -> Callable[..., Any]:
    """What Keras's trainer makes of a step. Before Keras 3.16, its caller did the compiling."""
    if takes(model._make_function, "out_shardings"):
        return model._make_function(step, shardings, concatenate)
    if model.jit_compile and not model.run_eagerly:
        step = jax.jit(step, donate_argnums=0, out_shardings=shardings)
    return model._make_function(step, concatenate)
