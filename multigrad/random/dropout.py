"""Dropout on portable numbers."""

import math
import numbers
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import saving
from multigrad.engine.plugin import run_as_written
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import Shard, can_gather_rows
from multigrad.engine.tensors import HALF, dtype_of, on_keras_device
from multigrad.random.draws import uniform
from multigrad.random.streams import Seed, Stream, check_seed, converted
from multigrad.variables.state import check_draw


def start_of_own_rows(inputs: Tensor, owner: str) -> Tensor | None:
    """On a replica, the position of its first entry in the mask of the whole batch."""
    if not can_gather_rows():
        return None
    return run_as_written(Shard, inputs, owner).start * math.prod(ops.shape(inputs)[1:])


def dropped(inputs: Tensor, rate: Any, stream: Stream) -> Tensor:
    """Zeroes each entry whose number in the stream is below `rate`, and scales the rest."""
    is_kept = stream.units("float32") >= stream.convert(rate, "float32")
    ops, dtype = stream.wanted, dtype_of(inputs)
    scale = 1 / (1 - rate)
    scaled = inputs * (
        scale if type(scale) is float and dtype not in HALF else converted(ops, scale, dtype)
    )
    return ops.where(stream.result(is_kept, "bool"), scaled, ops.zeros((), dtype))


@keras.saving.register_keras_serializable("multigrad")
class Dropout(keras.Layer):
    """Dropout with the same masks on every backend. A saved model resumes its sequence of masks.

    Args:
        rate: The share of entries to drop in training. The rest are scaled by 1 / (1 − rate).
        seed: An integer, or a `SeedGenerator` from which the layer draws one of its own.
        **kwargs: As for `keras.Layer`.
    """

    def __init__(self, rate: float, *, seed: Seed, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_seed(seed)
        if not isinstance(rate, (int, float, np.number)) or not 0 <= rate < 1:
            raise ValueError(f"Dropout's `rate` must be at least 0 and below 1, not {rate!r}.")
        if isinstance(seed, keras.random.SeedGenerator):  # A shared one would load as several.
            seed = float(uniform((), dtype="float32", seed=seed)) * 2**31
        self.rate, self.seed = float(rate), int(seed)
        self.generator = keras.random.SeedGenerator(self.seed)
        self.supports_masking = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or not self.rate:
            return inputs
        if "float" not in ops.dtype(inputs):
            raise TypeError(f"Dropout takes floats, not {ops.dtype(inputs)}. Cast its input.")
        check_draw(f"The dropout layer {self.name!r}", self.generator)
        inputs = on_keras_device(inputs)
        start = start_of_own_rows(inputs, f"The dropout layer {self.name!r}")
        stream = Stream(self.generator, ops.shape(inputs), who=None, start=start)
        return dropped(inputs, self.rate, stream)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return saving.versioned({**super().get_config(), "rate": self.rate, "seed": self.seed})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Dropout":
        config = saving.unversioned(config)
        rate = saving.entry(config, "rate", numbers.Real, "Dropout")
        return cls(rate, seed=saving.entry(config, "seed", int, "Dropout"), **config)

    def save_own_variables(self, store: Any) -> None:
        # Keras saves no generators, and each backend gives their state another dtype.
        store["stream"] = ops.convert_to_numpy(self.generator.state).astype("int64")

    def load_own_variables(self, store: Any) -> None:
        if "stream" in list(store.keys()):
            state = self.generator.state
            state.assign(np.asarray(store["stream"]).astype(dtype_of(state)))
