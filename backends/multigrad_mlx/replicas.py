"""Keras's `DataParallel` runs one process for each replica. What would need them all is refused."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import mlx.core as mx
from multigrad.extend import Replicas, Tensor, Unsupported, mode


class Processes(Replicas):
    def devices(self) -> list[str]:
        return keras.distribution.list_devices()

    def position(self) -> tuple[int, int]:
        return (mx.distributed.init().rank(), count) if (count := _count()) > 1 else (0, 1)

    def sum(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        _require_one()
        return super().sum(tensors)

    def require_same(self, tensors: Sequence[Tensor], message: str) -> None:
        _require_one()

    def update(self, apply: Callable[..., None], gradients: Sequence[Any], loss: Any) -> None:
        _require_one()
        super().update(apply, gradients, loss)

    def of_model(self, model: keras.Model) -> AbstractContextManager[int]:
        _require_one()
        return super().of_model(model)


def backward_on_share(
    backward: Callable[..., Any], residuals: Any, cotangents: Sequence[Tensor | None], needs: Any
) -> Sequence[Tensor | None]:
    """Keras averages gradients only at the end of its step. A rule that clips must see its share of dy."""
    if (count := _count()) == 1 or "is_retaining" in mode().notes:  # Such a derivative is ours.
        return backward(residuals, cotangents, needs)
    gradients = backward(
        residuals, [None if dy is None else dy / count for dy in cotangents], needs
    )
    return [None if dx is None else dx * count for dx in gradients]


def _count() -> int:
    return getattr(keras.distribution.distribution(), "num_processes", 1)


def _require_one() -> None:
    if _count() > 1:
        raise Unsupported.of(
            "replicas",
            "On MLX, multigrad doesn't share values between the processes of `DataParallel`, as own steps, "
            "drivers, flat optimizers, state and draws must. Use one process, or another backend.",
        )
