"""Joins the parts of the plugin contract, and holds the short verbs, for PyTorch."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch
from multigrad.extend import Plugin, Tensor

from multigrad_torch.autodiff import TorchAutodiff
from multigrad_torch.compiler import TorchCompiler
from multigrad_torch.host import TorchHostCalls
from multigrad_torch.replicas import replicas
from multigrad_torch.variables import TorchVariables


class TorchPlugin(TorchAutodiff, TorchHostCalls, TorchVariables, TorchCompiler, Plugin):
    tensor_type = torch.Tensor
    replicas = replicas

    def devices(self) -> list[str]:
        return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]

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


class _Immutable(torch.Tensor):
    """A tensor on which `+=` and the like make a new one. Results are plain tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    __iadd__, __isub__ = torch.Tensor.__add__, torch.Tensor.__sub__
    __imul__, __itruediv__ = torch.Tensor.__mul__, torch.Tensor.__truediv__
