"""What differs between the versions of JAX that multigrad supports."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.experimental
import jax.extend.core

# JAX 0.8 moved it.
enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
# These came to `jax.extend.core` from `jax.core`.
_core = jax.extend.core if hasattr(jax.extend.core, "jaxprs_in_params") else jax.core
find_top_trace, jaxprs_in_params = _core.find_top_trace, _core.jaxprs_in_params


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def taking_zeros(pull: Any) -> Callable[[Sequence[Any]], Any]:
    """Returns the pullback without an older JAX's check, which refuses a symbolic zero."""
    if isinstance(pull, jax.tree_util.Partial):
        return lambda seeds: pull.args[0](*seeds)
    return pull


def scan_layout(equation: Any) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carried. JAX 0.11 keeps a tree."""
    parameters = equation.params
    if "num_consts" in parameters:
        return parameters["num_consts"], parameters["num_carry"]
    constants, carry, _ = parameters["ft_in"].unpack()
    return len(constants), len(carry)


def running_traces() -> Iterator[Any]:
    """Yields JAX's running traces, innermost first. No public name shows them."""
    trace = find_top_trace(())
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)
