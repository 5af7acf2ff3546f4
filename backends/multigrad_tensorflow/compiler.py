"""Compiles by `tf.function`, and keeps AutoGraph from rewriting what must run as written."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Plugin, Tensor, noting

_as_written = tf.autograph.experimental.do_not_convert
_LENGTHS = [2**power for power in range(10, 31)]


class TensorFlowCompiler(Plugin):
    @_as_written
    def compile(
        self, function: Callable[..., Any], purpose: str = "many calls"
    ) -> Callable[..., Any]:
        if purpose == "elementwise":
            return functools.partial(_run_elementwise, function)
        if purpose in ("eager", "small steps", "shapes"):
            return function
        return tf.function(function, jit_compile=purpose == "xla", autograph=False)

    @_as_written
    def run_as_written(
        self, function: Callable[..., Any], args: Sequence[Any], op_label: str | None = None
    ) -> Any:
        return function(*args)

    def jit(
        self, function: Callable[..., Any], around: Callable[..., Any], jit_compile: bool
    ) -> Callable[..., Any]:
        graph = None

        def call(inputs: Sequence[Any]) -> list[Tensor]:
            nonlocal graph
            tensors = list(map(tf.convert_to_tensor, inputs))
            if graph is None:
                traced = tf.function(
                    lambda *xs: around(function, xs), jit_compile=jit_compile, autograph=False
                )
                with noting(in_jit=True):
                    graph = traced.get_concrete_function(*map(_spec_of, tensors))
            # The public call spends longer on its signature than a small graph takes to run.
            return graph._call_flat(tensors, graph.captured_inputs)

        return call

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    @_as_written
    def fold_columns(
        self, body: Callable[..., Any], carry: Any, matrix: Tensor, size: int
    ) -> tuple[Any, Tensor | None]:
        (height, width), has_blocks = matrix.shape, False
        # tf2onnx fails on a loop with a `TensorArray` that stays empty.
        if tf.executing_eagerly() or width < 2 * size or self.frozen_file():
            return super().fold_columns(body, carry, matrix, size)
        whole, rest = divmod(width, size)

        def advance(index: Tensor, carry: Any, stack: tf.TensorArray) -> Any:
            nonlocal has_blocks
            columns = tf.slice(matrix, (0, index * size), (height, size))
            carry, block = body(index * size, columns, carry)
            has_blocks = block is not None
            return index + 1, carry, stack.write(index, block) if has_blocks else stack

        _, carry, stack = tf.while_loop(
            lambda index, *_: index < whole,
            advance,
            (0, carry, tf.TensorArray(matrix.dtype, whole, element_shape=(height, size))),
            parallel_iterations=1,
            maximum_iterations=whole,
        )
        blocks = [stack.read(index) for index in range(whole) if has_blocks]  # These copy nothing.
        if rest:
            carry, block = body(whole * size, matrix[:, whole * size :], carry)
            blocks.append(block)
        return carry, tf.concat(blocks, axis=1) if has_blocks else None


@_as_written
def _run_elementwise(
    function: Callable[..., Sequence[Tensor]], vector: Tensor, shared: Tensor
) -> Sequence[Tensor]:
    # With a GPU, Keras gives the whole step to XLA wherever that works.
    if tf.executing_eagerly() or tf.config.list_logical_devices("GPU"):
        return function(vector, shared)
    if vector.shape[0] is not None:
        return _fused(function)(vector, shared)
    # XLA compiles once for each length, so lengths are rounded up to a few.
    length = tf.size(vector)
    padded = tf.reduce_min(tf.where(length <= _LENGTHS, _LENGTHS, tf.int32.max))
    results = _fused(function)(tf.pad(vector, [(0, padded - length)]), shared)
    return [result[:length] for result in results]


def _spec_of(x: Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(x.shape, x.dtype)


@functools.cache
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(function, jit_compile=True, autograph=False, reduce_retracing=True)
