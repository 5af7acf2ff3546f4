"""Joins the parts of the plugin contract, and holds the short verbs, for JAX."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import keras
import numpy as np
from multigrad.extend import Plugin, Tensor

from multigrad_jax.autodiff import JaxAutodiff
from multigrad_jax.compiler import JaxCompiler
from multigrad_jax.host import JaxHostCalls
from multigrad_jax.replicas import ShardedArrays
from multigrad_jax.sizes import JaxSizes
from multigrad_jax.trainer import JaxTrainer
from multigrad_jax.variables import JaxVariables


class JaxPlugin(JaxAutodiff, JaxHostCalls, JaxVariables, JaxCompiler, JaxSizes, JaxTrainer, Plugin):
    tensor_type = jax.Array
    replicas = ShardedArrays()

    def devices(self) -> list[str]:
        return [f"{device.platform}:{device.id}" for device in jax.devices()]

    def from_numpy(self, array: np.ndarray) -> Tensor:
        # A compiled function takes an array as it is, and sooner, but would narrow a float64 one.
        return array if array.dtype == np.float32 else jax.numpy.asarray(array, array.dtype)

    def as_tensor(self, value: Any) -> Tensor:
        tensor = super().as_tensor(value)
        return tensor.todense() if hasattr(tensor, "todense") else tensor

    @contextlib.contextmanager
    def float64(self) -> Iterator[None]:
        # Keras turns one flag on and never off. The other keeps Python floats in 64 bits.
        before = jax.config.jax_explicit_x64_dtypes
        mode = keras.config.x64_mode()
        try:
            if not jax.config.jax_enable_x64:
                keras.config.set_x64_mode("explicit_x64")
            with jax.enable_x64(True):
                yield
        finally:
            jax.config.update("jax_explicit_x64_dtypes", before)
            if keras.config.x64_mode() != mode:
                keras.config.set_x64_mode(mode)

    def full_precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")
