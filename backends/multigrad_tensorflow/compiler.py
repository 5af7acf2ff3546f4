"""Compiles by `tf.function`, and keeps AutoGraph from rewriting what must run as written."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Plugin, Tensor

from multigrad_tensorflow.exports import exportable

_as_written = tf.autograph.experimental.do_not_convert
_LENGTHS = [2**power for power in range(10, 31)]


class TensorFlowCompiler(Plugin):
    @_as_written
    def compile(
        self, function: Callable[..., Any], purpose: str = "many calls"
    ) -> Callable[..., Any]:
        if purpose == "elementwise":
            return functools.partial(_run_elementwise, function)
        if purpose in ("eager", "shapes"):
            return function
        return tf.function(function, jit_compile=purpose == "xla", autograph=False)

    @_as_written
    def run_as_written(
        self, function: Callable[..., Any], args: Sequence[Any], op_label: str | None = None
    ) -> Any:
        return function(*args)

    @_as_written
    def scan(
        self, body: Callable[..., Any], carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if tf.executing_eagerly():
            return super().scan(body, carry, xs)
        with exportable("`multigrad.Recurrent`"):
            return self._scan_in_graph(body, carry, xs)

    def _scan_in_graph(
        self, body: Callable[..., Any], carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        length = tf.shape(xs[0])[0]
        sources = [
            tf.TensorArray(x.dtype, length, element_shape=x.shape[1:]).unstack(x) for x in xs
        ]
        # For dtypes and shapes. In the real graph, its effects would keep this call from being pruned.
        with tf.__internal__.FuncGraph("samples").as_default():
            samples = body(carry, [x[0] for x in xs])[1]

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


@functools.cache
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(function, jit_compile=True, autograph=False, reduce_retracing=True)
