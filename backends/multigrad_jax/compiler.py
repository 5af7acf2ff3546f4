"""Compiles by `jax.jit`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from multigrad.extend import Plugin, Tensor

from multigrad_jax.held_state import rescue_weights


class JaxCompiler(Plugin):
    def compile(
        self, function: Callable[..., Any], *, eager: bool = False, jit: bool = False
    ) -> Callable[..., Any]:
        return function if eager else jax.jit(function)

    def differentiable_jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def run_as_written(
        self,
        label: str,
        function: Callable[..., Any],
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> Any:
        try:
            return function(constants, tensors)
        except Exception:
            rescue_weights()
            raise

    def scan(
        self, body: Callable[..., Any], carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        return jax.lax.scan(body, carry, list(xs))

    outside_traces = staticmethod(jax.ensure_compile_time_eval)
