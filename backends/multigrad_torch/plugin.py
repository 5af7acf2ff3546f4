"""multigrad's plugin for PyTorch: it joins the parts, and holds the short methods."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from multigrad.extend import BACKEND_OPS, Tensor

from multigrad_torch.autodiff import TorchAutodiff
from multigrad_torch.checkpoints import checkpoint
from multigrad_torch.compiler import TorchCompiler
from multigrad_torch.exports import TorchExports
from multigrad_torch.functions import get_device, on_device
from multigrad_torch.graphs import in_torch_func
from multigrad_torch.hooks import add_places_to_shared_hooks
from multigrad_torch.host import TorchHostCalls
from multigrad_torch.immutable import rebinding_all
from multigrad_torch.precision import without_tf32
from multigrad_torch.replicas import replicas
from multigrad_torch.state import TorchState

add_places_to_shared_hooks()

_RIGHT_IN_KERAS = """
image.map_coordinates image.perspective_transform image.sobel_edges linalg.norm
math.gammainc math.segment_max math.segment_min nn.adaptive_max_pool nn.celu nn.gelu nn.leaky_relu
nn.max_pool nn.selu nn.sparse_sigmoid numpy.absolute numpy.angle numpy.arctan2 numpy.argmax
numpy.fmod numpy.histogram numpy.max numpy.maximum numpy.median numpy.min numpy.nanmedian
numpy.nanpercentile numpy.percentile numpy.ravel numpy.std numpy.unique numpy.where
"""


class TorchPlugin(TorchAutodiff, TorchHostCalls, TorchState, TorchCompiler, TorchExports):
    tensor_type = torch.Tensor
    replicas = replicas
    needless_repairs = _RIGHT_IN_KERAS.split()
    checkpoint = staticmethod(checkpoint)
    on_device = staticmethod(on_device)

    def as_tensor(self, value: Any) -> Tensor:
        if not isinstance(value, keras.Variable):
            return value if isinstance(value, torch.Tensor) else super().as_tensor(value)
        # A layer may assign to a moving average before the backward has read it.
        return value.value if value.trainable else value.value.clone()

    def on_host(self, tensor: Tensor) -> np.ndarray | None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or in_torch_func():
            return None
        # NumPy has no bfloat16.
        return tensor.detach().numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else None

    # Keras converts each part, and sends the sizes to the device and back: a tenth of an eager step.
    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([x.flatten() for x in tensors])

    def split(self, vector: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        parts = vector.split(list(map(math.prod, shapes))) if len(shapes) > 1 else [vector]
        pairs = zip(parts, shapes, strict=True)
        return [x if len(shape) == 1 else x.reshape(shape) for x, shape in pairs]

    def setting(self, name: Any) -> contextlib.AbstractContextManager[Any]:
        if name == "compiled code":
            return rebinding_all()
        kind = torch.device(get_device()).type  # It is "meta" while Keras infers shapes.
        match name:
            case "float64 by default":
                return _float64_by_default(super().setting(name))
            case "full precision":
                return without_tf32()
            case "own dtypes" if kind != "meta":
                return torch.autocast(kind, enabled=False)
            case "repeatable":  # Unseeded Keras dropout draws from torch's own generator.
                return torch.random.fork_rng()
            case "outside traces" if kind == "meta":
                return keras.device(BACKEND_OPS.core.DEFAULT_DEVICE)  # Keras falls back on it too.
        return super().setting(name)


def _float64_by_default(in_keras: contextlib.AbstractContextManager[Any]) -> contextlib.ExitStack:
    """torch's own default is what a Python float becomes beside integers, as in `steps * 0.1`."""
    undo = contextlib.ExitStack()
    undo.enter_context(in_keras)
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float64)
    return undo
