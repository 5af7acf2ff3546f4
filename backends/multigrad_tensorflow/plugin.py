"""The verbs of the plugin contract, on TensorFlow."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from multigrad.extend import Plugin, Pullback, Tensor

from multigrad_tensorflow.custom_vjp import custom_vjp
from multigrad_tensorflow.host import host_call
from multigrad_tensorflow.replicas import StrategyReplicas
from multigrad_tensorflow.shapes import ensure_shapes, reshape_gradient
from multigrad_tensorflow.state import in_remat, write_state

_as_written = tf.autograph.experimental.do_not_convert


class TensorFlowPlugin(Plugin):
    compiles_host_calls = False
    tensor_type = tf.Tensor
    replicas = StrategyReplicas()

    custom_vjp = staticmethod(custom_vjp)
    host_call = staticmethod(host_call)
    write_state = staticmethod(write_state)
    in_remat = staticmethod(in_remat)
    reshape_gradient = staticmethod(reshape_gradient)
    ensure_shapes = staticmethod(ensure_shapes)
    outside_traces = staticmethod(tf.init_scope)

    def read(self, variable: keras.Variable) -> Tensor:
        return tf.stop_gradient(self.as_tensor(variable))

    def differentiable_jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.compile(function)

    def devices(self) -> list[str]:
        return [
            each.name.removeprefix("/device:").lower() for each in tf.config.list_logical_devices()
        ]

    def compile(
        self, function: Callable[..., Any], *, eager: bool = False, jit: bool = False
    ) -> Callable[..., Any]:
        return function if eager else tf.function(function, jit_compile=jit, autograph=False)

    def is_end_of_data(self, error: BaseException) -> bool:
        return isinstance(error, (StopIteration, tf.errors.OutOfRangeError))

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        # A copy is a node of its own, so uses of the same tensor by closure don't count.
        inputs = [tf.identity(x) for x in primals]
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            # A tape seeds each tensor once, even if it is returned twice.
            outputs = [tf.identity(y) for y in function(*inputs)]

        def pull(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
            seeds = zip(outputs, cotangents, strict=True)
            pairs = [(y, dy) for y, dy in seeds if dy is not None and _inexact(y)]
            gradients = [None] * len(inputs)
            if pairs and inputs:
                gradients = tape.gradient([y for y, _ in pairs], inputs, [dy for _, dy in pairs])
            return [
                tf.zeros_like(x) if dx is None else tf.ensure_shape(self.as_tensor(dx), x.shape)
                for x, dx in zip(inputs, gradients, strict=True)
            ]

        return outputs, pull

    def as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, tf.Tensor):
            return value
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.to_dense(value)
        return tf.convert_to_tensor(super().as_tensor(value))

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

    def map_rows(
        self, function: Callable[[Tensor], list[Tensor]], rows: Tensor
    ) -> Sequence[Tensor]:
        if tf.executing_eagerly():
            return super().map_rows(function, rows)
        return tf.vectorized_map(function, rows, warn=False)

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)


def _inexact(x: Tensor) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex
