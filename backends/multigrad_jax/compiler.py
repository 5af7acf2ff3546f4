"""Compiles by `jax.jit`, and loops by `jax.lax`."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from multigrad.extend import Plugin, Tensor, noting

from multigrad_jax.eager_loops import reused_loops
from multigrad_jax.exports import is_converting


class JaxCompiler(Plugin):
    def compile(
        self, function: Callable[..., Any], purpose: str = "many calls"
    ) -> Callable[..., Any]:
        if purpose in ("eager", "elementwise"):
            return function

        def traced(*args: Any, **kwargs: Any) -> Any:
            with noting(in_own_jit=True):
                return function(*args, **kwargs)

        return functools.partial(jax.eval_shape, traced) if purpose == "shapes" else jax.jit(traced)

    def setting(self, name: Any) -> AbstractContextManager[Any]:
        return reused_loops() if name == "reused loops" else super().setting(name)

    def scan(
        self, body: Callable[..., Any], carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        with reused_loops():
            return jax.lax.scan(body, carry, list(xs))

    def fold_columns(
        self, body: Callable[..., Any], carry: Any, matrix: Tensor, size: int
    ) -> tuple[Any, Tensor | None]:
        # Unrolled, as the body of jax2onnx's `fori_loop` can't be a closure.
        if is_converting(self):
            return super().fold_columns(body, carry, matrix, size)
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
            with reused_loops():
                state = jax.lax.fori_loop(0, whole, lambda i, now: run(i * size, size, *now), state)
        carry, joined = run(whole * size, rest, *state) if rest else state
        return carry, joined if has_blocks else None
