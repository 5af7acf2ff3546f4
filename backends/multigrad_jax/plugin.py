"""Joins the parts of the plugin contract, and holds the short verbs, for JAX."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from multigrad.extend import Plugin, Tensor
from multigrad.extend._bundled import HAS_X64_MODE, keeping_64_bits

from multigrad_jax.autodiff import JaxAutodiff
from multigrad_jax.compiler import JaxCompiler
from multigrad_jax.exports import JaxExports
from multigrad_jax.host import JaxHostCalls
from multigrad_jax.replicas import ShardedArrays
from multigrad_jax.sizes import JaxSizes
from multigrad_jax.trainer import JaxTrainer
from multigrad_jax.variables import JaxVariables
from multigrad_jax.versions import enable_x64


class JaxPlugin(
    JaxExports, JaxAutodiff, JaxHostCalls, JaxVariables, JaxCompiler, JaxSizes, JaxTrainer, Plugin
):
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
        explicit = getattr(jax.config, "jax_explicit_x64_dtypes", None)
        with contextlib.ExitStack() as stack:
            if not (HAS_X64_MODE and jax.config.jax_enable_x64):  # Keras would warn of a conflict.
                stack.enter_context(keeping_64_bits())
            if explicit is not None:  # Keras's x64 mode turns this flag on, and never off.
                stack.callback(jax.config.update, "jax_explicit_x64_dtypes", explicit)
            stack.enter_context(enable_x64(True))  # It keeps Python floats in 64 bits.
            yield

    def full_precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")
