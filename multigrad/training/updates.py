"""Stands between a model's own step and the optimizers that it applies."""

import operator
from collections.abc import Callable
from typing import Any

from keras import optimizers
from multigrad.base import nests
from multigrad.base.hooks import LOSS_SCALES, MINIMIZE, UPDATES, Handler, Hook
from multigrad.base.mode import mode
from multigrad.engine.plugin import plugin
from multigrad.engine.shards import shard_of_step
from multigrad.optimizers.flat import FlatOptimizer
from multigrad.optimizers.minimizing import minimize

UNEQUAL = (
    "differs between the replicas, so it was computed from one replica's rows. Take gradients with "
    "`wrt=`, of a mean over rows. Put any other statistic of the batch in a stateful layer."
)
UPDATES.add((FlatOptimizer, "apply"))
MINIMIZE.add((optimizers.Optimizer, "minimize", minimize))


class Updates:
    """Checks each use of an optimizer in an own step, for loss scaling and equal gradients on replicas.

    Attributes:
        applied: The `id` of each optimizer that the step has applied.
    """

    def __init__(self, label: str) -> None:
        self.label = label
        self.applied: set[int] = set()

    def handlers(self) -> dict[Hook, Handler]:
        """Returns the hook handlers for one run of the step."""
        scaled: set[int] = set()

        def scale(proceed: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            scaled.add(id(optimizer))
            return proceed(optimizer, *args, **kwargs)

        def apply(
            proceed: Callable[..., Any], optimizer: Any, grads: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if not mode().is_applying:
                if id(optimizer) not in scaled:
                    self._refuse_unscaling(optimizer)
                self.applied.add(id(optimizer))
                grads = self._same_on_replicas(list(grads))
            return proceed(optimizer, grads, *args, **kwargs)

        return {LOSS_SCALES: scale, MINIMIZE: operator.call, UPDATES: apply}

    def _refuse_unscaling(self, optimizer: Any) -> None:
        if isinstance(optimizer, optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor:
            raise ValueError(
                f"{self.label} applies the optimizer {optimizer.name!r}, which divides gradients by its "
                "loss scale, but never called its `scale_loss`. Differentiate "
                "`optimizer.scale_loss(loss)`. Under mixed_float16, `compile` adds such a scale unless "
                "it gets `auto_scale_loss=False`."
            )

    def _same_on_replicas(self, grads: list[Any]) -> list[Any]:
        if shard_of_step() is None:
            return grads
        given = [index for index, gradient in enumerate(grads) if gradient is not None]
        message = f"{self.label} applies a gradient that {UNEQUAL}"
        tensors = [plugin().as_tensor(grads[index]) for index in given]
        return nests.replaced(grads, given, plugin().replicas.checked_same(tensors, message))
