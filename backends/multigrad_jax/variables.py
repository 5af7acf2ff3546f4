"""Writes state, unless the new value could not leave the trace that made it."""

from collections.abc import Sequence
from typing import Any

import jax
import keras
from jax._src.interpreters.batching import BatchTrace
from multigrad.extend import Plugin, Tensor, is_building, state_refusal
from multigrad.extend._bundled import draw_refusal, in_rnn_cell

from multigrad_jax.held_state import rescue_weights
from multigrad_jax.versions import find_top_trace

_WHERE = (
    "`keras.remat`, a traced loop, branch or map, or a `jax.jit` that does not pass the state to "
    "`stateless_call`"
)


class JaxVariables(Plugin):
    def write_state(
        self, label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]
    ) -> None:
        if in_rnn_cell():
            raise NotImplementedError(state_refusal(label, "an RNN cell"))
        constants = [_primal(jax.lax.stop_gradient(value)) for value in values]
        here = _current_trace()
        if is_building():
            # JAX caches a body's trace, so one made now would later run in place of the real call.
            if here is not None and here.frame.debug_info.traced_for != "jit":
                raise NotImplementedError(state_refusal(label, _WHERE))
            return
        for variable, value in zip(variables, constants, strict=True):
            if _trace_of(variable.value) is not here or _trace_of(value) not in (here, None):
                raise NotImplementedError(state_refusal(label, _WHERE))
        for variable, value in zip(variables, constants, strict=True):
            variable.assign(value)

    def check_draw(self, label: str, seed: keras.Variable) -> None:
        if not is_building() and (_trace_of(seed.value) is not _current_trace() or _in_map()):
            rescue_weights()
            raise NotImplementedError(draw_refusal(label, f"an RNN cell, {_WHERE}"))


def _current_trace() -> Any:
    """The one that stages code, if any. A constant belongs to it, and to no transform above it."""
    return _trace_of(jax.lax.iota("int32", 1))


def _in_map() -> bool:
    trace = find_top_trace(())
    while trace is not None and not isinstance(trace, BatchTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def _primal(x: Tensor) -> Tensor:
    while hasattr(x, "primal"):
        x = x.primal
    return x


def _trace_of(x: Tensor) -> Any:
    """JAX has no public way to tell which trace a value belongs to."""
    return getattr(_primal(x), "_trace", None)
