"""torch as the author of foreign code."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import ResultSpec, Tensor
from multigrad.extend._bundled import SIZE_FROM_DATA, Flat, Guest, Traits, Unfit, closure_refusal

# Tensors that have shapes and no values, and a view of each operator. Neither has a public name.
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from multigrad_torch.modules import ModuleAdapter


class TorchGuest(Guest):
    name = "torch"

    def trace(self, function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
            fakes = _widened([torch.empty(x.shape, dtype=getattr(torch, x.dtype)) for x in inputs])
            with _Draws() as draws:
                outputs = function(*fakes)
        if any(y.requires_grad for y in outputs):
            raise closure_refusal("a trainable parameter")
        if not all(isinstance(size, int) for y in outputs for size in y.shape):
            raise Unfit(SIZE_FROM_DATA)
        if any(x._version for x in fakes):
            raise Unfit("changes an input in place. Write `x = x * 2` in place of `x *= 2`.")
        results = [ResultSpec(tuple(y.shape), str(y.dtype).removeprefix("torch.")) for y in outputs]
        return Traits(results, draws.were_seen)

    def pull_back(
        self, function: Flat, primals: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor]:
        is_nested = torch.is_grad_enabled()
        # The backwards of the fused attention kernels have no derivative.
        with (
            torch.enable_grad(),
            sdpa_kernel(SDPBackend.MATH) if is_nested else contextlib.nullcontext(),
        ):
            inputs = [
                x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in primals
            ]
            seeds = [
                pair
                for pair in zip(function(*inputs), cotangents, strict=True)
                if pair[0].requires_grad
            ]
            if not seeds:
                return list(map(torch.zeros_like, primals))
            ys, dys = zip(*seeds, strict=True)
            gradients = torch.autograd.grad(
                ys, inputs, dys, create_graph=is_nested, materialize_grads=True
            )
        return [dx.to_dense() for dx in gradients]

    def compile(self, function: Flat) -> Flat:
        def run(*inputs: Tensor) -> list[Tensor]:
            with torch.no_grad():
                return function(*_widened(inputs))

        return run

    def from_host(self, value: Any) -> Tensor:
        if value.dtype.name == "bfloat16":  # torch doesn't know NumPy's.
            return self.from_host(value.view(np.int16)).view(torch.bfloat16)
        # `from_numpy` warns of a read-only array. The code is known not to write to it.
        return torch.from_dlpack(np.require(value, requirements="CA"))

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    def run_at_home(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        return function(*_widened(inputs))

    def adapt_module(self, module: Any) -> Any:
        return ModuleAdapter(module, self.to_numpy)


def _widened(inputs: Sequence[Tensor]) -> list[Tensor]:
    """torch indexes with int64, which JAX and Keras narrow."""
    return [x.long() if x.dtype == torch.int32 else x for x in inputs]


class _Draws(TorchDispatchMode):
    were_seen = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in operator.tags:
            # Attention and recurrent kernels carry that tag even without dropout.
            given = dict(
                zip((each.name for each in operator._schema.arguments), args, strict=False)
            )
            rates = [
                each.name for each in operator._schema.arguments if each.name.startswith("dropout")
            ]
            self.were_seen |= not rates or any(
                {**given, **(kwargs or {})}.get(name) for name in rates
            )
        return operator(*args, **(kwargs or {}))
