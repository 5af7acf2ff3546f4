"""Compiles by `mx.compile`, or runs as it is the code that needs values."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import mlx.core as mx
import numpy as np
from multigrad.extend import BRANCHES, SWITCHES, Plugin, Tensor, is_building, map_leaves, noting

from multigrad_mlx.hooks import WHILE_LOOPS
from multigrad_mlx.retention import retaining
from multigrad_mlx.switch import is_switched_off, without_compiler
from multigrad_mlx.traces import (
    has_values,
    in_transform,
    needs_values,
    open_traces,
    or_else,
    tracing,
)


class MlxCompiler(Plugin):
    def compile(
        self, function: Callable[..., Any], purpose: str = "many calls"
    ) -> Callable[..., Any]:
        if purpose == "shapes":
            return functools.partial(_run_for_shapes, function)
        if purpose in ("eager", "elementwise", "small steps"):
            return function
        compiled = _Compiled(function)
        return lambda *args: compiled(*map_leaves(_as_array, args))

    def jit(
        self, function: Callable[..., Any], around: Callable[..., Any], jit_compile: bool
    ) -> Callable[..., Any]:
        compiled = _Compiled(functools.partial(around, function))
        return lambda inputs: compiled([x if type(x) is mx.array else _as_array(x) for x in inputs])

    def is_tracing(self) -> bool:
        return bool(open_traces())

    def while_loop(
        self, body: Callable[..., Any], carry: list[Tensor], max_steps: int
    ) -> list[Tensor]:
        if "shapes" in open_traces():
            return body(carry)
        for _ in range(max_steps):
            if not has_values(*carry):
                raise needs_values("`multigrad.while_loop` runs until its values say to stop")
            if not carry[0]:
                break
            carry = body(carry)
        return carry

    def run_uncached(self, function: Callable[[], Any], variables: Sequence[keras.Variable]) -> Any:
        with without_compiler():
            return function()

    def traces_for(self, key: Hashable) -> contextlib.ExitStack:
        return without_compiler()


class _Compiled:
    """MLX can neither call Python nor loop in compiled code. A function that does stays uncompiled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        def traced(*args: Any) -> Any:
            with noting(traces=("compile",)):
                key, results = mx.random.state[0].tolist(), retaining(lambda: function(*args))
                if mx.random.state[0].tolist() != key:
                    raise needs_values("It draws anew from MLX's own generator")
                return results

        self._function, self._compiled = function, mx.compile(traced)

    def __call__(self, *args: Any) -> Any:
        # In a transform, the function may close over arrays that a cached graph must not keep.
        if in_transform() or is_building():
            return self._function(*args)
        results = self._run(args)
        mx.async_eval(results)  # Or the state of a long run would grow into one graph.
        return results

    def _run(self, args: Sequence[Any]) -> Any:
        if self._compiled is None or is_switched_off():
            return self._function(*args)
        traced = functools.partial(_apart_from_closures, self._compiled, args)
        return or_else(traced, lambda: self._give_up(args))

    def _give_up(self, args: Sequence[Any]) -> Any:
        self._compiled = None
        return self._function(*args)


def _apart_from_closures(compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Calls a compiled function, on copies if it closes over an argument, which MLX refuses to trace."""
    try:
        return compiled(*args)
    except ValueError as error:
        if "uncaptured inputs" not in str(error):
            raise
    return compiled(*map_leaves(lambda x: mx.array(x) if isinstance(x, mx.array) else x, args))


def _as_array(x: Any) -> Any:
    return keras.ops.convert_to_tensor(x) if isinstance(x, (np.ndarray, np.generic, float)) else x


def _run_for_shapes(function: Callable[..., Any], *args: Any) -> None:
    """Runs the function without computing its lazy arrays. Each branch and loop body runs once."""

    def each_branch(_: object, __: Tensor, branches: Sequence[Any], *operands: Tensor) -> Any:
        last = [branch(*operands) for branch in branches][-1]
        return map_leaves(lambda y: copy.copy(y) if isinstance(y, mx.array) else y, last)

    def one_step(loop: Any, condition: Any, body: Any, loop_vars: Any, *_: Any, **__: Any) -> Any:
        return loop(lambda *args: [condition(*args), True][-1], body, loop_vars, 1)

    with (
        tracing("shapes"),
        BRANCHES.by(lambda cond, pred, *branches: each_branch(cond, pred, branches)),
        SWITCHES.by(each_branch),
        WHILE_LOOPS.by(one_step),
    ):
        function(*map_leaves(_as_array, args))
