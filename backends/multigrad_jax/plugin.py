"""multigrad's plugin for JAX: it joins the parts, and holds the short methods."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np
from jax._src.interpreters.partial_eval import DynamicJaxprTrace  # No public name tells it apart.
from multigrad.extend import Fields, Tensor

from multigrad_jax.autodiff import JaxAutodiff
from multigrad_jax.compiler import JaxCompiler
from multigrad_jax.exports import JaxExports
from multigrad_jax.host import JaxHostCalls
from multigrad_jax.precision import without_tf32
from multigrad_jax.replicas import ShardedArrays
from multigrad_jax.state import JaxState
from multigrad_jax.versions import enable_x64, running_traces

jax.tree_util.register_pytree_node(
    Fields,
    lambda fields: ([fields[key] for key in sorted(fields)], tuple(sorted(fields))),
    lambda keys, values: Fields(zip(keys, values, strict=True)),
)

_RIGHT_IN_KERAS = """
image.resize image.sobel_edges linalg.cholesky linalg.cholesky_inverse linalg.det linalg.eigh
math.segment_max math.segment_min nn.celu nn.gelu nn.hard_sigmoid nn.hard_tanh nn.max_pool
nn.one_hot nn.selu numpy.argmax numpy.cbrt numpy.fmod numpy.ldexp numpy.max numpy.maximum numpy.min
numpy.nextafter numpy.nonzero numpy.unique numpy.where
"""


class JaxPlugin(JaxAutodiff, JaxHostCalls, JaxState, JaxCompiler, JaxExports):
    tensor_type = jax.Array
    replicas = ShardedArrays()
    needless_repairs = _RIGHT_IN_KERAS.split()

    def as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, np.ndarray):
            # JAX's functions take an array as it is, and sooner, but would narrow a float64 one.
            return value if value.dtype == np.float32 else jax.numpy.asarray(value, value.dtype)
        tensor = super().as_tensor(value)
        return tensor.todense() if hasattr(tensor, "todense") else tensor

    def on_host(self, tensor: Tensor) -> np.ndarray | None:
        is_staged = any(isinstance(trace, DynamicJaxprTrace) for trace in running_traces())
        if is_staged or isinstance(tensor, jax.core.Tracer):
            return None
        return np.asarray(tensor) if jax.default_backend() == "cpu" else None

    def setting(self, name: Any) -> contextlib.AbstractContextManager[Any]:
        match name:
            case "float64":
                return _float64(functools.partial(super().setting, name))
            case "float64 by default":
                return _float64_by_default(functools.partial(super().setting, name))
            case "full precision":
                return without_tf32()
            case "outside traces":
                return jax.ensure_compile_time_eval()
        return super().setting(name)


@contextlib.contextmanager
def _float64(in_keras: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    explicit = getattr(jax.config, "jax_explicit_x64_dtypes", None)
    with contextlib.ExitStack() as stack:
        # Keras would warn of a conflict.
        if not (hasattr(keras.config, "x64_mode") and jax.config.jax_enable_x64):
            stack.enter_context(in_keras())
        if explicit is not None:  # Keras's x64 mode turns this flag on, and never off.
            stack.callback(jax.config.update, "jax_explicit_x64_dtypes", explicit)
        stack.enter_context(enable_x64(True))  # It keeps Python floats in 64 bits.
        yield


def _float64_by_default(
    in_keras: Callable[[], contextlib.AbstractContextManager[Any]],
) -> contextlib.ExitStack:
    """Keras's x64 mode has JAX narrow arrays and Python floats. JAX's own flag keeps them."""
    undo, was_enabled = contextlib.ExitStack(), jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    with warnings.catch_warnings(action="ignore"):  # Keras warns that the flag is not its own mode.
        undo.enter_context(in_keras())
    undo.callback(jax.config.update, "jax_enable_x64", was_enabled)
    return undo
