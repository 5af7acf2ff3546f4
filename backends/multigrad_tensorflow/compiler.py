"""Compiles by `tf.function`, and keeps AutoGraph from rewriting what must run as written."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Plugin, Tensor

_as_written = tf.autograph.experimental.do_not_convert


class TensorFlowCompiler(Plugin):
    def compile(
        self, function: Callable[..., Any], *, eager: bool = False, jit: bool = False
    ) -> Callable[..., Any]:
        return function if eager else tf.function(function, jit_compile=jit, autograph=False)

    def differentiable_jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.compile(function)

    @_as_written
    def run_as_written(
        self,
        label: str,
        function: Callable[..., Any],
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> Any:
        return function(constants, tensors)

    @_as_written
    def run_uncompiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    @_as_written
    def scan(
        self, body: Callable[..., Any], carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if tf.executing_eagerly():
            return super().scan(body, carry, xs)
        length = tf.shape(xs[0])[0]
        sources = [
            tf.TensorArray(x.dtype, length, element_shape=x.shape[1:]).unstack(x) for x in xs
        ]
        samples = body(carry, [x[0] for x in xs])[1]  # For dtypes and shapes. The graph prunes it.

        def advance(index: Tensor, old: list[Tensor], stacks: list[tf.TensorArray]) -> Any:
            new, ys = body(old, [source.read(index) for source in sources])
            for value, earlier in zip(new, old, strict=True):
                value.set_shape(earlier.shape)
            return (
                index + 1,
                new,
                [stack.write(index, y) for stack, y in zip(stacks, ys, strict=True)],
            )

        empty = [tf.TensorArray(y.dtype, length, element_shape=y.shape) for y in samples]
        _, carry, stacks = tf.while_loop(
            lambda index, *_: index < length, advance, (0, carry, empty), maximum_iterations=length
        )
        results = [stack.stack() for stack in stacks]
        for result in results:
            result.set_shape(xs[0].shape[:1] + result.shape[1:])
        return carry, results

    outside_traces = staticmethod(tf.init_scope)
