"""The verbs of the plugin contract, on PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from multigrad.extend import Plugin, Pullback, Rule, Tensor

from multigrad_torch.custom_vjp import custom_vjp
from multigrad_torch.dynamo import as_one_node
from multigrad_torch.vjp import vjp


class TorchPlugin(Plugin):
    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return custom_vjp(rule, inputs)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        return vjp(function, primals)

    def run_as_written(
        self,
        label: str,
        function: Callable[..., Any],
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return as_one_node(label, function, constants, tensors)
        return function(constants, tensors)

    @torch.compiler.disable
    def run_uncompiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)
