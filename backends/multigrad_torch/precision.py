"""Full float32 products, for torch as the backend and as a guest."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from multigrad.extend import shared_by_threads

from multigrad_torch.hooks import OLD_TF32_FLAG


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    with _tf32_off(), OLD_TF32_FLAG.by(_as_before):
        yield


def _as_before(read: Callable[[], bool]) -> bool:
    try:
        return read()
    except RuntimeError:  # The block has made the two settings differ from this one.
        return True


@shared_by_threads
@contextlib.contextmanager
def _tf32_off() -> Iterator[None]:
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
        yield
    finally:
        cudnn.fp32_precision = "none"
        for kind in pinned:
            kind.fp32_precision = "tf32"
