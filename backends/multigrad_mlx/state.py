"""Variables and steps."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import mlx.core as mx
from multigrad.extend import (
    Caller,
    Plugin,
    Tensor,
    given_value,
    in_rnn_cell,
    is_building,
    own_values_of,
    take_execution,
    writes_are_held,
)

from multigrad_mlx.switch import recover_from_interrupt
from multigrad_mlx.traces import (
    in_compiled_step,
    in_keras_map,
    in_transform,
    open_traces,
    or_else,
)

_UNSEEN = "MLX's own `mx.compile`, `mx.vmap` or `mx.grad`"


class MlxState(Plugin):
    def assign(
        self,
        variables: Sequence[keras.Variable],
        values: Sequence[Tensor],
        as_constants: bool = False,
    ) -> None:
        values = list(map(mx.stop_gradient if as_constants else copy.copy, values))
        if not in_transform():  # Only the thread that made an array can compute it.
            mx.async_eval(values)
        super().assign(variables, values)

    def wait_for(self, tensors: Sequence[Tensor]) -> None:
        if not in_transform():
            mx.eval(list(tensors))

    def repeats(
        self, use: str, variables: Sequence[keras.Variable], values: Sequence[Tensor] = ()
    ) -> str | None:
        if use == "state" and in_rnn_cell():
            return "an RNN cell"
        if use == "effect" and in_transform() and in_keras_map():
            return "`vectorized_map`"
        if use not in ("state", "draw", "read") or is_building() or not in_transform():
            return None
        if use != "read" and in_keras_map():
            return "`vectorized_map`"
        pairs = zip(map(given_value, variables), own_values_of(variables), strict=True)
        if all(given is None or given is not own for given, own in pairs):
            return None  # A scope passes them in and out.
        if "unknown" in (traces := open_traces()):
            return _UNSEEN if use == "read" else f"{_UNSEEN}, except through `stateless_call`"
        is_lost = in_compiled_step() or ("compile" in traces and not writes_are_held())
        return "a compiled step that doesn't hold it" if is_lost and use != "read" else None

    def protect_step(
        self, model: keras.Model, function: Callable[..., Any], caller: Caller
    ) -> Callable[..., Any]:
        """A step that turns out to need values runs again, and from then on, without `mx.compile`."""

        def run(state: Any, batches: Iterator[Any]) -> Any:
            recover_from_interrupt()
            if not model.jit_compile:
                return function(state, batches)
            execution = take_execution(model, batches)

            def uncompiled() -> Any:
                model.jit_compile = False
                return function(state, iter(execution))

            # Any other failure is what Keras alone would give.
            return or_else(lambda: function(state, iter(execution)), uncompiled, only_if_asked=True)

        return run
