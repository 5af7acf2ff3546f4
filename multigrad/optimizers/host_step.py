"""Runs a step written in NumPy, and ends `fit` in good order if it raises.

An exception inside a compiled step would cost the weights on JAX. So the step becomes a no-op, `fit`
is told to stop, and the exception is raised when `fit` finalizes the optimizer.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from multigrad.base.keras_internals import Loop, running_loops
from multigrad.engine.host_calls import call_host
from multigrad.engine.rule import ResultSpec, Tensor
from multigrad.engine.tensors import dtype_of
from multigrad.variables.models import unwrapped


class HostStep:
    def __init__(self) -> None:
        self._held: tuple[Exception, Loop] | None = None

    @property
    def failure(self) -> Exception | None:
        """What a step raised in the `fit` that is running. A failure ends with its `fit`."""
        if self._held and self._held[1] not in _running_fits():
            self._held = None
        return self._held[0] if self._held else None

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
                    if (fit := _fit_of(optimizer)) is None:
                        raise
                    self._held, fit.model.stop_training = (error, fit), True
            return [np.array(array) for array in arrays[:count]]

        specs = [ResultSpec(tuple(x.shape), dtype_of(x)) for x in carried]
        return call_host(
            f"The optimizer {type(optimizer).__name__}", guarded, [*carried, *others], specs
        )

    def raise_failure(self) -> None:
        failure, self._held = self.failure, None
        if failure is not None:
            raise failure


def _running_fits() -> Iterator[Loop]:
    return running_loops(["fit"], all_threads=True)  # An engine may run the step on another thread.


def _fit_of(optimizer: Any) -> Loop | None:
    return next(
        (fit for fit in _running_fits() if unwrapped(fit.model.optimizer) is optimizer), None
    )
