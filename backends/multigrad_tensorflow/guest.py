"""TensorFlow as the author of foreign code."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from multigrad.extend import Flat, Guest, ResultSpec, Tensor, Traits, Unfit
from tensorflow.python.framework import op_callbacks

from multigrad_tensorflow.custom_gradients import checking_transposes
from multigrad_tensorflow.gaps import with_missing_gradients
from multigrad_tensorflow.images import with_differentiable_images

_ALIGNMENT = 64  # TensorFlow aborts the process on a tensor whose address is no multiple of it.
_DRAWING = re.compile(
    r"Random.*|(Parameterized)?TruncatedNormal|Multinomial|RngReadAndSkip|Stateful.*(Uniform|Normal).*"
)


class TensorFlowGuest(Guest):
    name = "tensorflow"
    unknown_size_hint = (
        "In a graph, `x.shape` has `None` for a size that is not known yet, such as the batch size. Use "
        "`tf.shape(x)[0]` in place of `x.shape[0]`."
    )

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, (tf.Tensor, tf.Variable))

    def trace(self, function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
        graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph
        for variable in graph.trainable_variables:
            raise Unfit.closure(f"the trainable variable {variable.name!r}")
        if not all(y.shape.is_fully_defined() for y in graph.structured_outputs):
            raise Unfit.size_from_data(" If it is fixed, say so with `tf.ensure_shape`.")
        whole = graph.as_graph_def()
        nodes = [*whole.node, *(node for each in whole.library.function for node in each.node_def)]
        results = [ResultSpec(tuple(y.shape), y.dtype.name) for y in graph.structured_outputs]
        return Traits(results, any(_DRAWING.fullmatch(node.op) for node in nodes))

    def needs_values(self, error: Exception) -> bool:
        is_for_numpy = "symbolic tf.Tensor" in str(error) or "attribute 'numpy'" in str(error)
        return is_for_numpy or isinstance(error, tf.errors.OperatorNotAllowedInGraphError)

    def plain_copies(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        return list(inputs) if tf.executing_eagerly() else None  # Tapes stay in their own thread.

    def watch(self, function: Flat, inputs: Sequence[Tensor]) -> Traits:
        kinds: set[str] = set()

        def note(kind: str, *_: Any, **__: Any) -> None:
            kinds.add(kind)

        op_callbacks.add_op_callback(note)
        try:
            with tf.GradientTape() as tape:
                function(*inputs)
        finally:
            op_callbacks.remove_op_callback(note)
        for variable in tape.watched_variables():
            raise Unfit.closure(f"the trainable variable {variable.name!r}")
        return Traits([], any(map(_DRAWING.fullmatch, kinds)))

    def pull_back(
        self, function: Flat, primals: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor]:
        inputs = list(map(tf.identity, primals))
        with with_missing_gradients(), with_differentiable_images(), checking_transposes():
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(inputs)
                outputs = list(map(tf.identity, function(*inputs)))
            gradients = tape.gradient(outputs, inputs, list(cotangents), "zero")
        return list(map(tf.convert_to_tensor, gradients))

    def compile(self, function: Flat) -> Flat:
        return tf.function(function, autograph=False)

    def from_host(self, value: Any) -> Tensor:
        if isinstance(value, np.ndarray):
            return tf.constant(value)
        is_aligned = value.data_ptr() % _ALIGNMENT == 0  # Only torch hands its tensors over.
        return tf.experimental.dlpack.from_dlpack(
            (value if is_aligned else value.clone()).__dlpack__()
        )
