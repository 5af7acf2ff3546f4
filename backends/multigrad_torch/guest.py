"""torch as the author of foreign code."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import Flat, Guest, KeptPullback, Order, Tensor, Unfit
from torch.nn.attention import SDPBackend, sdpa_kernel

from multigrad_torch import pullbacks, tracing
from multigrad_torch.graphs import leaves_behind
from multigrad_torch.modules import ModuleAdapter
from multigrad_torch.precision import without_tf32
from multigrad_torch.pullbacks import Graph
from multigrad_torch.tracing import widened


class TorchGuest(Guest):
    name = "torch"
    runs_python = True
    lock = pullbacks.lock
    trace = staticmethod(tracing.trace)
    needs_values = staticmethod(tracing.needs_values)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def compile(self, function: Flat) -> Flat:
        def run(*inputs: Tensor) -> list[Tensor]:
            with self.lock, torch.no_grad():
                return function(*widened(inputs))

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
            with sdpa_kernel(SDPBackend.MATH) if len(orders) > 1 else contextlib.nullcontext():
                gradients = Graph(function, varied, values[:count])(orders, values[count:])
            assert gradients is not None
            return gradients

        return run

    def from_host(self, value: Any) -> Tensor:
        if value.dtype.name == "bfloat16":  # torch doesn't know NumPy's.
            return self.from_host(value.view(np.int16)).view(torch.bfloat16)
        if value.flags.writeable:
            return torch.from_numpy(np.require(value, requirements=["C", "A"]))
        # Such an array is lent only for the call, and the graph or the code may keep the tensor.
        tensor = torch.empty(value.shape, dtype=getattr(torch, value.dtype.name))
        np.copyto(tensor.numpy(), value)
        return tensor

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        with self.lock, without_tf32():  # The setting is the whole process's.
            yield

    def run_at_home(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        return function(*widened(inputs))

    def run_untraced(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs, own = self.run_at_home(function, inputs), set(map(id, inputs))
        for leaf in leaves_behind(outputs, until=inputs):
            if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in own:
                raise Unfit.closure("a trainable parameter")
        return outputs

    def adapt_module(self, module: Any) -> Any:
        return ModuleAdapter(module, self.to_numpy)
