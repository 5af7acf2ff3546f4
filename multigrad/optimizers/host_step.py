"""Runs a step written in NumPy, and ends `fit` in good order if it raises.

An exception inside a compiled step would cost the weights on JAX. So the step becomes a no-op, `fit`
is told to stop, and the exception is raised when `fit` finalizes the optimizer.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from multigrad.core.contract import ResultSpec, Tensor
from multigrad.core.host_calls import call_host
from multigrad.core.stack import callers
from multigrad.core.tensors import dtype_of

_FIT = inspect.unwrap(keras.Model.fit).__code__


class HostStep:
    def __init__(self) -> None:
        self.failure: Exception | None = None

    def run(
        self,
        optimizer: Any,
        step: Callable[..., list[np.ndarray]],
        carried: Sequence[Tensor],
        others: Sequence[Tensor],
    ) -> list[Tensor]:
        """Returns the new values of `carried`. `step` gets copies of `carried`, then of `others`."""
        count = len(carried)

        def guarded(*arrays: np.ndarray) -> list[np.ndarray]:
            if self.failure is None:
                try:
                    return step(*[np.array(array) for array in arrays])
                except Exception as error:
                    if (model := _model_in_fit(optimizer)) is None:
                        raise
                    self.failure, model.stop_training = error, True
            return [np.array(array) for array in arrays[:count]]

        specs = [ResultSpec(tuple(x.shape), dtype_of(x)) for x in carried]
        return call_host(
            f"The optimizer {type(optimizer).__name__}", guarded, [*carried, *others], specs
        )

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure


def _model_in_fit(optimizer: Any) -> keras.Model | None:
    """Keras does not tell an optimizer its model, and the step may be on another thread."""
    for top in sys._current_frames().values():
        for frame in callers(top):
            if frame.f_code is _FIT:
                model = frame.f_locals["self"]
                if optimizer is getattr(model.optimizer, "inner_optimizer", model.optimizer):
                    return model
    return None
