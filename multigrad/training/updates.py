"""Stands between a model's own step and the optimizers that it applies."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import optimizers
from multigrad.base import nests
from multigrad.base.interception import Interception
from multigrad.base.keras_internals import outside_scopes, weights_of
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import shard_of_step
from multigrad.optimizers.flat import FlatOptimizer
from multigrad.training.ownership import Ownership, as_keras_expects
from multigrad.variables.models import optimizers_of, unwrapped

UNEQUAL = (
    "differs between the replicas, so it was computed from one replica's rows. Take gradients with "
    "`wrt=`, of a mean over rows. Put any other statistic of the batch in a stateful layer."
)
_CLASSES = (
    optimizers.Optimizer,
    optimizers.LossScaleOptimizer,
    *filter(None, [getattr(optimizers, "MultiOptimizer", None)]),  # An older Keras has none.
    FlatOptimizer,
)
_APPLY = Interception(*[(cls, "apply") for cls in _CLASSES[::-1]])
_SCALE = Interception(*[(cls, "scale_loss") for cls in _CLASSES[1::-1]])


class Updates:
    """Builds each optimizer on the weights that it is first given, and checks each use of one."""

    def __init__(self, ownership: Ownership) -> None:
        self.ownership, self.model, self.label = ownership, ownership.model, ownership.label
        self.owned: set[int] = set()
        # The first values of the variables made in this execution, which no snapshot has.
        self.new_state: list[tuple[keras.Variable, Tensor]] = []

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """A block for one run of the step."""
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
            is_applying = True
            try:
                with as_keras_expects():
                    values = self._prepare(
                        optimizer, values, trainable_variables, id(optimizer) in scaled
                    )
                    return proceed(optimizer, values, trainable_variables)
            finally:
                is_applying = False

        with _SCALE.by(scale), _APPLY.by(apply):
            yield

    def reset_new_optimizers(self) -> None:
        while self.new_state:
            variable, value = self.new_state.pop()
            variable.assign(value)

    def _prepare(
        self, optimizer: Any, grads: list[Any], weights: Any, is_scaled: bool
    ) -> list[Any]:
        self._require_owned(optimizer)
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
            self._build(optimizer, list(weights))
        changed = [*(weights_of(optimizer) if weights is None else weights), *optimizer.variables]
        for variable in changed:
            self.ownership.require(variable)
        plugin().unshare(changed)
        if shard_of_step() is None:
            return grads
        given = [index for index, gradient in enumerate(grads) if gradient is not None]
        message = f"{self.label} applies a gradient that {UNEQUAL}"
        checked = plugin().replicas.checked_same([grads[index] for index in given], message)
        return nests.replaced(grads, given, checked)

    def _build(self, optimizer: Any, weights: list[keras.Variable]) -> None:
        earlier = set(map(id, optimizer.variables))
        with outside_scopes(), plugin().outside_traces():
            with keras.name_scope(optimizer.name):
                optimizer.build(weights)
            optimizer.built = True
            new = [variable for variable in optimizer.variables if id(variable) not in earlier]
            self.new_state += [(variable, plugin().read(variable)) for variable in new]

    def _require_owned(self, optimizer: Any) -> None:
        if id(optimizer) not in self.owned:
            held = optimizers_of(self.model).values()
            self.owned = {id(each) for outer in held for each in (outer, unwrapped(outer))}
        if id(optimizer) not in self.owned:
            raise ValueError(
                f"{self.label} uses the optimizer {optimizer.name!r}, which the model doesn't own. Pass "
                "it to `compile`, or make it an attribute of the model."
            )
