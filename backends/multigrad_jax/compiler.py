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

    def fold_columns(
        self, body: Callable[..., Any], carry: Any, matrix: Tensor, size: int
    ) -> tuple[Any, Tensor | None]:
        has_blocks = False

        def run(start: Any, size: int, carry: Any, joined: Tensor) -> tuple[Any, Tensor]:
            nonlocal has_blocks
            carry, block = body(start, jax.lax.dynamic_slice_in_dim(matrix, start, size, 1), carry)
            if has_blocks := block is not None:
                joined = jax.lax.dynamic_update_slice_in_dim(joined, block, start, 1)
            return carry, joined

        whole, rest = divmod(matrix.shape[1], size)
        state = carry, jax.numpy.zeros_like(matrix)
        if whole:
            state = jax.lax.fori_loop(0, whole, lambda i, now: run(i * size, size, *now), state)
        carry, joined = run(whole * size, rest, *state) if rest else state
        return carry, joined if has_blocks else None

    outside_traces = staticmethod(jax.ensure_compile_time_eval)
