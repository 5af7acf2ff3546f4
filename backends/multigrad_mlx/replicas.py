"""Keras's `DataParallel` runs one process for each replica. What would need them all is refused."""

from typing import NoReturn

import keras
import mlx.core as mx
from multigrad.extend import Replicas, Unsupported


class Processes(Replicas):
    def devices(self) -> list[str]:
        return keras.distribution.list_devices()

    def position(self) -> tuple[int, int]:
        if (distribution := keras.distribution.distribution()) is None:
            return 0, 1
        return mx.distributed.init().rank(), distribution.num_processes

    def __getattribute__(self, name: str) -> object:
        is_shared = name in ("sum", "require_same", "update", "of_model", "start_equal")
        return _refuse if is_shared and self.splits_batch() else super().__getattribute__(name)


def _refuse(*_: object) -> NoReturn:
    raise Unsupported.of(
        "replicas",
        "On MLX, multigrad doesn't share values between the processes of `DataParallel`, as own steps, "
        "drivers, flat optimizers, state and draws must. Use one process, or another backend.",
    )
