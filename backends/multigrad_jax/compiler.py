"""Compiles by `jax.jit`, and loops by `jax.lax`."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax._src.core import EvalTrace  # No public name tells the kinds of trace apart.
from jax._src.interpreters.ad import JVPTrace, LinearizeTrace
from multigrad.extend import Plugin, Tensor, noting

from multigrad_jax.caches import trace_branches_once, traced_once
from multigrad_jax.eager_loops import reused_loops
from multigrad_jax.exports import is_converting
from multigrad_jax.versions import find_top_trace, running_traces


class JaxCompiler(Plugin):
    def compile(
        self, function: Callable[..., Any], purpose: str = "many calls"
    ) -> Callable[..., Any]:
        if purpose in ("eager", "elementwise"):
            return function
        if purpose == "small steps":
            return jax.jit(function)

        def traced(*args: Any, **kwargs: Any) -> Any:
            with noting(in_own_jit=True):
                return function(*args, **kwargs)

        return functools.partial(jax.eval_shape, traced) if purpose == "shapes" else jax.jit(traced)

    def jit(
        self, function: Callable[..., Any], around: Callable[..., Any], jit_compile: bool
    ) -> Callable[..., Any]:
        return self.compile(functools.partial(around, function))

    def is_tracing(self) -> bool:
        return not isinstance(find_top_trace(()), EvalTrace)

    def setting(self, name: Any) -> AbstractContextManager[Any]:
        if name == "compiled code":
            trace_branches_once()
        return reused_loops() if name == "reused loops" else super().setting(name)

    def scan(
        self, body: Callable[..., Any], carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        with reused_loops():
            return jax.lax.scan(traced_once(body), carry, list(xs))

    def while_loop(
        self, body: Callable[..., Any], carry: list[Tensor], max_steps: int
    ) -> list[Tensor]:
        def counted(state: tuple[Tensor, list[Tensor]]) -> tuple[Tensor, list[Tensor]]:
            return state[0] + 1, body(state[1])

        def if_due(carry: list[Tensor], _: None) -> tuple[list[Tensor], None]:
            return jax.lax.cond(carry[0], traced_once(body), lambda same: same, carry), None

        with reused_loops():
            if _is_differentiating():  # `lax.while_loop` has no reverse mode.
                return jax.lax.scan(traced_once(if_due), carry, length=max_steps)[0]
            goes_on = lambda state: state[1][0] & (state[0] < max_steps)  # noqa: E731
            return jax.lax.while_loop(goes_on, traced_once(counted), (np.int32(0), carry))[1]

    def checkpoint(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        return jax.checkpoint(traced_once(function))(list(inputs))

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


def _is_differentiating() -> bool:
    return any(isinstance(trace, (JVPTrace, LinearizeTrace)) for trace in running_traces())
