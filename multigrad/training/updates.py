"""Stands between a model's own step and the optimizers that it applies."""

from collections.abc import Callable
from typing import Any

import keras
from keras import optimizers
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.hooks import LOSS_SCALES, UPDATES, Handler, Hook
from multigrad.base.keras_internals import in_scope, weights_of
from multigrad.engine.plugin import plugin
from multigrad.engine.shards import shard_of_step
from multigrad.optimizers.flat import FlatOptimizer
from multigrad.training.ownership import Ownership
from multigrad.variables.models import build_on_weights, innermost, optimizers_of, unwrapped
from multigrad.variables.scope import Scope
from multigrad.variables.step import Step

UNEQUAL = (
    "differs between the replicas, so it was computed from one replica's rows. Take gradients with "
    "`wrt=`, of a mean over rows. Put any other statistic of the batch in a stateful layer."
)
UPDATES.add((FlatOptimizer, "apply"))


class Updates:
    """Builds each optimizer on the weights that it is first given, and checks each use of one."""

    def __init__(self, step: Step, ownership: Ownership) -> None:
        self.step, self.ownership = step, ownership
        self.model, self.label = ownership.model, ownership.label
        self.owned: set[int] = set()
        self.applied: set[int] = set()

    def handlers(self) -> dict[Hook, Handler]:
        """Those for one run of the step."""
        scaled: set[int] = set()
        is_applying = False

        def scale(proceed: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._require_owned(optimizer)
            scaled.add(id(optimizer))
            return proceed(optimizer, *args, **kwargs)

        def apply(
            proceed: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
        ) -> Any:
            nonlocal is_applying
            if is_applying:  # A base class's method, or an inner optimizer's.
                return proceed(optimizer, grads, trainable_variables)
            values = [
                plugin().as_tensor(each) if isinstance(each, keras.Variable) else each
                for each in grads
            ]
            trainable_variables = trainable_variables and list(trainable_variables)
            self._require_owned(optimizer)
            is_applying = True
            try:
                with self.ownership.scope.paused():  # Keras's updates need the engine's variables.
                    values = self._prepare(
                        optimizer, values, trainable_variables, id(optimizer) in scaled
                    )
                    return proceed(optimizer, values, trainable_variables)
            finally:
                is_applying = False

        return {LOSS_SCALES: scale, UPDATES: apply}

    def _prepare(
        self, optimizer: Any, grads: list[Any], weights: Any, is_scaled: bool
    ) -> list[Any]:
        unscales = (
            isinstance(optimizer, optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor
        )
        if unscales and not is_scaled:
            raise ValueError(
                f"{self.label} applies the optimizer {optimizer.name!r}, which divides gradients by its "
                "loss scale, but never called its `scale_loss`. Differentiate "
                "`optimizer.scale_loss(loss)`. Under mixed_float16, `compile` adds such a scale unless "
                "it gets `auto_scale_loss=False`."
            )
        if not optimizer.built and weights is not None:
            with plugin().setting("outside traces"):
                in_scope(None, self._build, optimizer, list(weights))
        if id(optimizer) not in self.applied:
            self._watch_schedules(optimizer)
            self.applied.add(id(optimizer))
        changed = [*(weights_of(optimizer) if weights is None else weights), *optimizer.variables]
        self.ownership.require(*changed)
        plugin().copy_on_write(changed)
        if shard_of_step() is None:
            return grads
        given = [index for index, gradient in enumerate(grads) if gradient is not None]
        message = f"{self.label} applies a gradient that {UNEQUAL}"
        checked = plugin().replicas.checked_same([grads[index] for index in given], message)
        return nests.replaced(grads, given, checked)

    def _build(self, optimizer: Any, weights: list[keras.Variable]) -> None:
        earlier = set(map(id, optimizer.variables))
        build_on_weights(optimizer, weights)
        self.step.new_variables.add(each for each in optimizer.variables if id(each) not in earlier)

    def _watch_schedules(self, optimizer: Any) -> None:
        """The update is not watched, so each schedule is called here, with its writes and draws held."""
        for each in innermost(optimizer):
            self.ownership.scope.run(Scope().run, getattr, each, "learning_rate")

    def _require_owned(self, optimizer: Any) -> None:
        if id(optimizer) in self.owned:
            return
        held = optimizers_of(self.model).values()
        if not any(optimizer is each for outer in held for each in (outer, unwrapped(outer))):
            raise RefusedValue.of(
                "step",
                f"{self.label} uses the optimizer {optimizer.name!r}, which the model doesn't own. Pass "
                "it to `compile`, or make it an attribute of the model.",
            )
        self.owned.add(id(optimizer))
