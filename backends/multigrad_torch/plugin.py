"""The verbs of the plugin contract, on PyTorch."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from multigrad.extend import Plugin, Tensor, in_stateless_scope

from multigrad_torch.custom_vjp import custom_vjp
from multigrad_torch.dynamo import as_one_node
from multigrad_torch.host import host_call
from multigrad_torch.state import write
from multigrad_torch.vjp import vjp


class TorchPlugin(Plugin):
    custom_vjp = staticmethod(custom_vjp)
    host_call = staticmethod(host_call)
    write = staticmethod(write)
    vjp = staticmethod(vjp)

    def outside_traces(self) -> contextlib.AbstractContextManager[Any]:
        return keras.device("cpu")  # Keras builds on the meta device.

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach().clone()

    def compile(
        self, function: Callable[..., Any], *, eager: bool = False, jit: bool = False
    ) -> Callable[..., Any]:
        return torch.no_grad()(function)  # A compiled graph could not be differentiated twice.

    def assign(self, variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
        if in_stateless_scope() or not variables:
            return super().assign(variables, values)
        with torch.no_grad():  # One call for all, as in torch's own optimizers.
            return torch._foreach_copy_([variable.value for variable in variables], list(values))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([x.flatten() for x in tensors])

    def split(self, vector: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        parts = (
            vector.split([math.prod(shape) for shape in shapes]) if len(shapes) > 1 else [vector]
        )
        return [
            x if len(shape) == 1 else x.reshape(shape)
            for x, shape in zip(parts, shapes, strict=True)
        ]

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy(force=True)

    def as_tensor(self, value: Any) -> Tensor:
        if not isinstance(value, keras.Variable):
            return value
        # A layer may assign to a moving average before the backward has read it.
        return value.value if value.trainable else value.value.clone()

    def run_as_written(
        self,
        label: str,
        function: Callable[..., Any],
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return function(constants, tensors)
        if any(isinstance(value, np.ndarray) for value in constants):  # Dynamo makes it a tensor.
            return self.run_uncompiled(function, constants, tensors)
        return as_one_node(label, function, constants, tensors)

    @torch.compiler.disable
    def run_uncompiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)
