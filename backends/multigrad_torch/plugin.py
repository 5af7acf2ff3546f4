"""The verbs of the plugin contract, on PyTorch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch
from multigrad.extend import Plugin, Tensor
from multigrad.extend._bundled import in_stateless_scope
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from multigrad_torch.custom_vjp import custom_vjp
from multigrad_torch.dynamo import as_one_node
from multigrad_torch.host import host_call
from multigrad_torch.replicas import replicas
from multigrad_torch.state import in_remat, write_state
from multigrad_torch.vjp import vjp


class TorchPlugin(Plugin):
    tensor_type = torch.Tensor
    replicas = replicas

    custom_vjp = staticmethod(custom_vjp)
    host_call = staticmethod(host_call)
    write_state = staticmethod(write_state)
    in_remat = staticmethod(in_remat)
    vjp = staticmethod(vjp)

    def outside_traces(self) -> contextlib.AbstractContextManager[Any]:
        is_meta = keras.ops.zeros(()).is_meta  # As it is while Keras infers shapes.
        return keras.device("cpu") if is_meta else contextlib.nullcontext()

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach().clone()

    def differentiable_jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(_own_code(function), backend="aot_eager")  # It needs no C++ compiler.

    def devices(self) -> list[str]:
        return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]

    def compile(
        self, function: Callable[..., Any], *, eager: bool = False, jit: bool = False
    ) -> Callable[..., Any]:
        return torch.no_grad()(function)  # A compiled graph could not be differentiated twice.

    def assign(self, variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
        if in_stateless_scope() or not variables:
            return super().assign(variables, values)
        with torch.no_grad():  # One call for all, as in torch's own optimizers.
            return torch._foreach_copy_([variable.value for variable in variables], list(values))

    def immutable(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if torch.compiler.is_compiling() else tensor.as_subclass(_Immutable)

    def repeatable(self) -> contextlib.AbstractContextManager[Any]:
        return torch.random.fork_rng()  # Unseeded Keras dropout draws from torch's own generator.

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        cudnn = torch.backends.cudnn  # Only its layers round to TF32 unless asked to.
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(RuntimeError):  # The user has chosen, by `fp32_precision`.
                undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
            yield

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
            try:
                return function(constants, tensors)
            except GuardOnDataDependentSymNode as error:  # Keras would drop this one's message.
                raise NotImplementedError(
                    f"{label} branches or loops on its data, which torch.export can't trace."
                ) from error
        if any(isinstance(value, np.ndarray) for value in constants):  # Dynamo makes it a tensor.
            return self.run_uncompiled(function, constants, tensors)
        return as_one_node(label, function, constants, tensors)

    @torch.compiler.disable
    def run_uncompiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo quietly stops compiling a code object after eight variants, so this one is new."""

    def call(*args: Any) -> Any:
        return function(*args)

    call.__code__ = call.__code__.replace()
    return call


class _Immutable(torch.Tensor):
    """A tensor on which `+=` and the like make a new one. Results are plain tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    __iadd__, __isub__ = torch.Tensor.__add__, torch.Tensor.__sub__
    __imul__, __itruediv__ = torch.Tensor.__mul__, torch.Tensor.__truediv__
