"""The verbs of the plugin contract, on PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from multigrad.extend import HostFunction, Plugin, Pullback, ResultSpec, Rule, Tensor

from multigrad_torch.custom_vjp import custom_vjp
from multigrad_torch.dynamo import as_one_node
from multigrad_torch.host import host_call
from multigrad_torch.vjp import vjp


class TorchPlugin(Plugin):
    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return custom_vjp(rule, inputs)

    def host_call(
        self,
        label: str,
        function: HostFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        return host_call(label, function, inputs, results)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        return vjp(function, primals)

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
