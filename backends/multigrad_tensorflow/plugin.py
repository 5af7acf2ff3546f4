"""multigrad's plugin for TensorFlow: it joins the parts, and holds the short methods."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from multigrad.extend import Tensor
from tensorflow.python.eager import context  # Only `set_seed` is public.

from multigrad_tensorflow.autodiff import TensorFlowAutodiff
from multigrad_tensorflow.compiler import TensorFlowCompiler
from multigrad_tensorflow.exports import TensorFlowExports, exportable
from multigrad_tensorflow.hooks import PREFETCHES, add_places_to_shared_hooks
from multigrad_tensorflow.host import TensorFlowHostCalls
from multigrad_tensorflow.loops import TensorFlowLoops
from multigrad_tensorflow.precision import without_tf32
from multigrad_tensorflow.python_floats import follow_floatx
from multigrad_tensorflow.replicas import StrategyReplicas
from multigrad_tensorflow.state import TensorFlowState, variables_as_values

add_places_to_shared_hooks()

_RIGHT_IN_KERAS = """
image.map_coordinates linalg.cholesky_inverse linalg.det nn.hard_sigmoid nn.hard_tanh nn.one_hot
nn.sparse_sigmoid numpy.absolute numpy.angle numpy.argpartition numpy.clip numpy.hypot numpy.ldexp
numpy.median numpy.nanmedian numpy.nanpercentile numpy.nextafter numpy.nonzero numpy.percentile
numpy.ravel numpy.unique numpy.where
"""


class TensorFlowPlugin(
    TensorFlowAutodiff,
    TensorFlowHostCalls,
    TensorFlowState,
    TensorFlowCompiler,
    TensorFlowLoops,
    TensorFlowExports,
):
    tensor_type = tf.Tensor
    replicas = StrategyReplicas()
    needless_repairs = _RIGHT_IN_KERAS.split()

    def as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, tf.Tensor):
            return value
        if isinstance(
            value, np.ndarray
        ):  # Keras's conversion would add a tenth to a solver's step.
            return tf.constant(value)
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.to_dense(value)
        return tf.convert_to_tensor(super().as_tensor(value))

    def on_host(self, tensor: Tensor) -> np.ndarray | None:
        is_there = tf.executing_eagerly() and "CPU" in getattr(tensor, "backing_device", "")
        return np.asarray(tensor._numpy()) if is_there else None  # `numpy` counts as an escape.

    def setting(self, name: Any) -> contextlib.AbstractContextManager[Any]:
        if name == "float64 by default":
            follow_floatx()
        if name == "compiled code":
            return variables_as_values()
        if name == "no prefetching":
            return PREFETCHES.by(_without_prefetching)
        if name == "repeatable":
            return _keeping_seed()
        if name == "full precision":
            return without_tf32()
        return tf.init_scope() if name == "outside traces" else super().setting(name)

    @contextlib.contextmanager
    def stepping(self, label: str, lock: Any = None) -> Iterator[None]:
        with super().stepping(label, lock), exportable(label):
            yield


@contextlib.contextmanager
def _keeping_seed() -> Iterator[None]:
    seed = context.global_seed()
    try:
        yield
    finally:
        if context.global_seed() != seed:
            tf.random.set_seed(seed)


def _without_prefetching(_: Any, dataset: tf.data.Dataset, *__: Any) -> tf.data.Dataset:
    options = tf.data.Options()
    options.autotune.enabled = False  # It would add a prefetch of its own.
    return dataset.with_options(options)
