"""TensorFlow as the author of foreign code."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from multigrad.extend import Flat, Guest, KeptPullback, Order, ResultSpec, Tensor, Traits, Unfit

from multigrad_tensorflow.precision import without_tf32
from multigrad_tensorflow.pullbacks import SplitGraph, differentiated

_DRAWING = re.compile(r"RngReadAndSkip|Stateful.*(Uniform|Normal|Binomial).*")
_WRITING = re.compile(
    r"Assign.*VariableOp|Resource(Scatter|Apply|SparseApply|StridedSlice|CountUpTo).*|LookupTable(Insert|Remove).*"
)


class TensorFlowGuest(Guest):
    name = "tensorflow"
    alignment = 64  # TensorFlow aborts the process on a tensor whose address is no multiple of it.
    unknown_size_hint = (
        "In a graph, `x.shape` has `None` for a size that is not known yet, such as the batch size. Use "
        "`tf.shape(x)[0]` in place of `x.shape[0]`."
    )

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, (tf.Tensor, tf.Variable))

    def trace(self, function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
        graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph
        if trained := graph.trainable_variables:
            raise Unfit.closure(f"the trainable variable {trained[0].name!r}")
        if not all(y.shape.is_fully_defined() for y in graph.structured_outputs):
            raise Unfit.size_from_data(" If it is fixed, say so with `tf.ensure_shape`.")
        whole = graph.as_graph_def()
        nodes = [*whole.node, *(node for each in whole.library.function for node in each.node_def)]
        results = [ResultSpec(tuple(y.shape), y.dtype.name) for y in graph.structured_outputs]
        return Traits(
            results, any(map(_draws, nodes)), next(filter(None, map(_effect, nodes)), None)
        )

    def needs_values(self, error: Exception) -> bool:
        is_for_numpy = "symbolic tf.Tensor" in str(error) or "attribute 'numpy'" in str(error)
        return is_for_numpy or isinstance(error, tf.errors.OperatorNotAllowedInGraphError)

    def compile(self, function: Flat) -> Flat:
        return _by_shape(
            lambda specs: tf.function(function, autograph=False).get_concrete_function(*specs)
        )

    def keeping(
        self, function: Flat, varied: tuple[int, ...]
    ) -> Callable[..., tuple[list[Tensor], KeptPullback]]:
        return _by_shape(functools.partial(SplitGraph, function, varied))

    def derivative(self, function: Flat, orders: tuple[Order, ...]) -> Flat:
        return functools.reduce(differentiated, orders, function)

    def from_host(self, value: Any) -> Tensor:
        if isinstance(value, np.ndarray):
            return tf.constant(value)
        if str(value.dtype).endswith(".int32"):  # Even a GPU's kernels read these from the host.
            value = value.cpu()
        return tf.experimental.dlpack.from_dlpack(value.__dlpack__())

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return np.array(tensor.numpy())  # NumPy can't read a tensor of bfloat16 itself.

    def to_dlpack(self, tensor: Tensor, on_cpu: bool) -> Any:
        """A capsule, as a tensor's own `__dlpack__` rejects the stream that a GPU's consumer passes."""
        if on_cpu and "CPU" not in tensor.backing_device:
            with tf.device("CPU"):
                tensor = tf.identity(tensor)
        return tf.experimental.dlpack.to_dlpack(tensor)

    def run_untraced(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        with tf.GradientTape() as tape:
            outputs = function(*inputs)
        if trained := tape.watched_variables():
            raise Unfit.closure(f"the trainable variable {trained[0].name!r}")
        return outputs

    def has_device(self, kind: str, index: int) -> bool:
        return kind == "cuda" and index < len(tf.config.list_logical_devices("GPU"))

    full_precision = staticmethod(without_tf32)


def _draws(node: Any) -> bool:
    """Each kernel with a generator of its own takes two seeds. A recurrent one uses them for dropout."""
    if node.op.startswith("CudnnRNN"):
        return node.attr["dropout"].f > 0
    return "seed2" in node.attr or bool(_DRAWING.fullmatch(node.op))


def _effect(node: Any) -> str | None:
    if node.op in ("PyFunc", "EagerPyFunc"):
        return "calls Python without `numpy_function(..., stateful=False)`"
    return "assigns a variable" if _WRITING.fullmatch(node.op) else None


def _by_shape(make: Callable[[list[tf.TensorSpec]], Callable[..., Any]]) -> Callable[..., Any]:
    """As `tf.function` finds its trace, in less time."""

    @functools.cache
    def made(*forms: tuple[tuple[int, ...], tf.DType]) -> Callable[..., Any]:
        return make([tf.TensorSpec(*form) for form in forms])

    return lambda *inputs: made(*[(tuple(x.shape), x.dtype) for x in inputs])(*inputs)
