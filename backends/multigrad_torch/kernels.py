"""Keeps torch from the fused kernels that lack a derivative."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from multigrad.extend import shared_by_threads

from multigrad_torch.hooks import RECURRENT_KERNELS

_switching = threading.RLock()  # cuDNN's switch is the whole process's.
_ATTENTION_FLAGS = [
    (
        getattr(torch._C, f"_get_{x}_sdp_enabled"),
        getattr(torch._C, f"_set_sdp_use_{x}"),
        x == "math",
    )
    for x in ("math", "flash", "mem_efficient", "cudnn", "overrideable")
]


def twice_differentiable() -> contextlib.AbstractContextManager[None]:
    """The backwards of the fused attention kernels, and of cuDNN's recurrent ones, have no derivative."""
    return _with_neither() if torch.cuda.is_initialized() else _plain_attention()


@contextlib.contextmanager
def _with_neither() -> Iterator[None]:
    with _plain_attention(), recurrent_without_cudnn():
        yield


@shared_by_threads
@contextlib.contextmanager
def _plain_attention() -> Iterator[None]:
    """Does what `sdpa_kernel(SDPBackend.MATH)` does, which would add a tenth to a small `jvp`."""
    changed = [(put, wanted) for get, put, wanted in _ATTENTION_FLAGS if get() != wanted]
    for put, wanted in changed:
        put(wanted)
    try:
        yield
    finally:
        for put, wanted in changed:
            put(not wanted)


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
