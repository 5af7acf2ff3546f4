"""Joins the parts of the plugin contract, and holds the short verbs, for TensorFlow."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from multigrad.extend import Plugin, Tensor

from multigrad_tensorflow.autodiff import TensorFlowAutodiff
from multigrad_tensorflow.compiler import TensorFlowCompiler
from multigrad_tensorflow.exports import TensorFlowExports
from multigrad_tensorflow.host import TensorFlowHostCalls
from multigrad_tensorflow.replicas import StrategyReplicas
from multigrad_tensorflow.sizes import TensorFlowSizes
from multigrad_tensorflow.trainer import TensorFlowTrainer
from multigrad_tensorflow.variables import TensorFlowVariables


class TensorFlowPlugin(
    TensorFlowExports,
    TensorFlowAutodiff,
    TensorFlowHostCalls,
    TensorFlowVariables,
    TensorFlowCompiler,
    TensorFlowSizes,
    TensorFlowTrainer,
    Plugin,
):
    tensor_type = tf.Tensor
    replicas = StrategyReplicas()

    def devices(self) -> list[str]:
        return [
            each.name.removeprefix("/device:").lower() for each in tf.config.list_logical_devices()
        ]

    def as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, tf.Tensor):
            return value
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.to_dense(value)
        return tf.convert_to_tensor(super().as_tensor(value))

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)
