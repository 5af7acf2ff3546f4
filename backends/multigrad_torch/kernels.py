"""Keeps torch from the fused kernels that lack a derivative."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from multigrad_torch.hooks import RECURRENT_KERNELS

_switching = threading.RLock()  # cuDNN's switch is the whole process's.


@contextlib.contextmanager
def twice_differentiable() -> Iterator[None]:
    """The backwards of the fused attention kernels, and of cuDNN's recurrent ones, have no derivative."""
    with sdpa_kernel(SDPBackend.MATH), recurrent_without_cudnn():
        yield


def recurrent_without_cudnn() -> contextlib.AbstractContextManager[Any]:
    """Convolutions keep it."""
    if not torch.cuda.is_initialized():
        return contextlib.nullcontext()
    return RECURRENT_KERNELS.by(_without_cudnn)


def _without_cudnn(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _switching:
        was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            return proceed(*args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = was_enabled
