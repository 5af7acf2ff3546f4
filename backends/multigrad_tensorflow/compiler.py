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

    outside_traces = staticmethod(tf.init_scope)
