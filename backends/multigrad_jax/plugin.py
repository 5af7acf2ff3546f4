"""The verbs of the plugin contract, on JAX."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.interpreters import ad
from multigrad.extend import Plugin, Pullback, Tensor
from multigrad.extend._bundled import VariableLog

from multigrad_jax.custom_vjp import custom_vjp
from multigrad_jax.export import require_in_export
from multigrad_jax.host import host_call
from multigrad_jax.replicas import ShardedArrays
from multigrad_jax.state import write_state
from multigrad_jax.trainer import rescue_weights, sync_variables


class JaxPlugin(Plugin):
    tensor_type = jax.Array
    replicas = ShardedArrays()

    custom_vjp = staticmethod(custom_vjp)
    host_call = staticmethod(host_call)
    write_state = staticmethod(write_state)
    sync_variables = staticmethod(sync_variables)
    rescue_weights = staticmethod(rescue_weights)
    outside_traces = staticmethod(jax.ensure_compile_time_eval)

    def run_as_written(
        self,
        label: str,
        function: Callable[..., Any],
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> Any:
        try:
            return function(constants, tensors)
        except Exception:
            rescue_weights()
            raise

    def require_at_most(self, size: Any, limit: int, message: str) -> None:
        if not jax.export.is_symbolic_dim(size):
            return super().require_at_most(size, limit, message)
        return require_in_export(jax.numpy.asarray(size) <= limit, message)

    def differentiable_jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def devices(self) -> list[str]:
        return [f"{device.platform}:{device.id}" for device in jax.devices()]

    def compile(
        self, function: Callable[..., Any], *, eager: bool = False, jit: bool = False
    ) -> Callable[..., Any]:
        return function if eager else jax.jit(function)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        # A compiled function takes an array as it is, and sooner, but would narrow a float64 one.
        return array if array.dtype == np.float32 else jax.numpy.asarray(array, array.dtype)

    def wait(self, result: Any) -> Any:
        return jax.block_until_ready(result)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        log = VariableLog()

        # Values written to variables must leave the trace as results, or they leak as tracers.
        def pure(*args: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            with log:
                outputs = function(*args)
            return outputs, [value for _, value in log.writes.values()]

        outputs, pull, written = jax.vjp(pure, *primals, has_aux=True)
        if log.would_lose_losses():
            raise NotImplementedError(
                "On JAX, a loss can't be added from inside a multigrad transform, by `add_loss` or "
                "an activity regularizer. Return it from the function and add it outside."
            )
        for (variable, _), value in zip(log.writes.values(), written, strict=True):
            variable.assign(value)
        return outputs, lambda cotangents: list(pull(list(map(_as_cotangent, outputs, cotangents))))

    def as_tensor(self, value: Any) -> Tensor:
        tensor = super().as_tensor(value)
        return tensor.todense() if hasattr(tensor, "todense") else tensor

    def map_rows(
        self, function: Callable[[Tensor], list[Tensor]], rows: Tensor
    ) -> Sequence[Tensor]:
        return jax.vmap(function)(rows)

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


def _as_cotangent(y: Tensor, dy: Tensor | None) -> Any:
    if dy is None or not jax.dtypes.issubdtype(y.dtype, jax.numpy.inexact):
        return ad.Zero(jax.typeof(y).to_tangent_aval())
    return dy
