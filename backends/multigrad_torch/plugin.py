"""Joins the parts of the plugin contract, and holds the short verbs, for PyTorch."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch
from multigrad.extend import Plugin, Tensor
from multigrad.extend._bundled import Interception

from multigrad_torch.autodiff import TorchAutodiff
from multigrad_torch.compiler import TorchCompiler
from multigrad_torch.exports import TorchExports
from multigrad_torch.host import TorchHostCalls
from multigrad_torch.immutable import immutable, rebinding
from multigrad_torch.replicas import replicas
from multigrad_torch.variables import TorchVariables

# `cudnn.flags` and `torch.export` read this to put it back, and it raises under the newer setting.
_OLD_TF32_FLAG = Interception((torch._C, "_get_cudnn_allow_tf32"))


class TorchPlugin(
    TorchExports, TorchAutodiff, TorchHostCalls, TorchVariables, TorchCompiler, Plugin
):
    tensor_type = torch.Tensor
    replicas = replicas

    def devices(self) -> list[str]:
        kind = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if kind else 0
        return ["cpu", *(f"{kind}:{index}" for index in range(count))]

    immutable = staticmethod(immutable)
    rebinding = staticmethod(rebinding)

    def repeatable(self) -> contextlib.AbstractContextManager[Any]:
        return torch.random.fork_rng()  # Unseeded Keras dropout draws from torch's own generator.

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        # Only cuDNN rounds to TF32 unless asked to. Setting `allow_tf32` could not be undone: its
        # layers would stop following the general setting.
        cudnn = torch.backends.cudnn
        if cudnn.fp32_precision != "none":  # The user has chosen.
            yield
            return
        cudnn.fp32_precision = "ieee"
        # These no longer follow it once anything has set `allow_tf32`, as `torch.export` does.
        pinned = [kind for kind in (cudnn.conv, cudnn.rnn) if kind.fp32_precision == "tf32"]
        for kind in pinned:
            kind.fp32_precision = "ieee"
        try:
            with _OLD_TF32_FLAG.by(lambda _: True):
                yield
        finally:
            cudnn.fp32_precision = "none"
            for kind in pinned:
                kind.fp32_precision = "tf32"

    def own_dtypes(self) -> contextlib.AbstractContextManager[Any]:
        kind = keras.ops.zeros(()).device.type
        return contextlib.nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False)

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
