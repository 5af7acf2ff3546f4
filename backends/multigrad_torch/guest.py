"""torch as the author of foreign code."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import Flat, Guest, KeptPullback, Order, Tensor, Unfit

from multigrad_torch import borrowed, pullbacks, tracing
from multigrad_torch.graphs import leaves_behind
from multigrad_torch.kernels import twice_differentiable
from multigrad_torch.modules import ModuleAdapter
from multigrad_torch.precision import without_tf32
from multigrad_torch.pullbacks import Graph
from multigrad_torch.tracing import widened


class TorchGuest(Guest):
    name = "torch"
    runs_python = True
    lock = pullbacks.lock
    trace = staticmethod(tracing.trace)
    borrowing = staticmethod(borrowed.borrowing)
    needs_values = staticmethod(tracing.needs_values)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def is_traced(self, value: Any) -> bool:
        return self.is_tensor(value) and tracing.is_fake(value)

    def compile(self, function: Flat) -> Flat:
        def run(*inputs: Tensor) -> list[Tensor]:
            with self.lock, torch.no_grad():
                outputs = function(*widened(inputs))
            return [y.detach() for y in outputs]  # None is then the code's own constant.

        return run

    def keeping(
        self, function: Flat, varied: tuple[int, ...]
    ) -> Callable[..., tuple[list[Tensor], KeptPullback]]:
        def run(*inputs: Tensor) -> tuple[list[Tensor], KeptPullback]:
            graph = Graph(function, varied, widened(inputs))
            if graph.closes_over_leaf:
                raise Unfit.closure(
                    "a tensor that is being differentiated, or that an earlier call left"
                )
            return [y.detach() for y in graph.outputs], graph

        return run

    def derivative(self, function: Flat, orders: tuple[Order, ...]) -> Flat:
        def run(*values: Tensor) -> list[Tensor]:
            count = len(values) - sum(len(order.used) for order in orders)
            varied = sorted({i for order in orders for i in order.varied if i < count})
            with twice_differentiable() if len(orders) > 1 else contextlib.nullcontext():
                gradients = Graph(function, varied, values[:count])(orders, values[count:])
            assert gradients is not None
            return gradients

        return run

    def from_host(self, value: Any) -> Tensor:
        return borrowed.own_tensor(value)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """A gradient, which may be as large as the model, needs no copy."""
        is_own = borrowed.is_sole_owner(tensor)
        return borrowed.as_array(tensor) if is_own else borrowed.as_array(tensor).copy()

    full_precision = staticmethod(without_tf32)

    def run_at_home(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        return function(*widened(inputs))

    def run_untraced(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs, own = self.run_at_home(function, inputs), set(map(id, inputs))
        for leaf in leaves_behind(outputs, until=inputs):
            if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in own:
                raise Unfit.closure("a trainable parameter")
        return outputs

    def adapt_module(self, module: Any) -> Any:
        return ModuleAdapter(module)
