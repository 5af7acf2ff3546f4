"""The loss of one batch, which an optimizer may evaluate many times in one step.

Every evaluation runs with its writes held. Those of the first wait until the update is over, and the
others are dropped. So all evaluations find the same seeds and state, and these advance once.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor, Tensors
from multigrad.engine.shards import shard_of_step
from multigrad.engine.tensors import cast, dtype_of
from multigrad.optimizers.looks import offering
from multigrad.transforms.gradients import over_replicas, shard_for
from multigrad.transforms.jacobians import hvp
from multigrad.transforms.reverse import for_gradients, linearize
from multigrad.transforms.weights import require_reads
from multigrad.variables.functional import functional
from multigrad.variables.scope import Scope, add_losses, assign_here, current_value


class BatchLoss:
    """The `Looks` of a function that reads the weights, and returns its loss and anything else.

    Args:
        label: Names the optimizer in errors.
        scale: What to multiply the loss by on the way back, as half precision needs.
    """

    def __init__(
        self,
        label: str,
        function: Callable[[], tuple[Tensor, Any]],
        weights: Sequence[keras.Variable],
        scale: Tensor | float | None,
    ) -> None:
        self.label, self.function, self.weights, self.scale = label, function, weights, scale
        self._state: list[keras.Variable] = []  # What the function assigns, besides the weights.

    def descend(
        self, update: Callable[[Tensor, list[Tensor]], None], is_watched: bool
    ) -> tuple[Tensor, Any]:
        """Returns `function()`, after `update(loss, scaled_gradient)`, which may take looks."""
        engine = plugin()
        with contextlib.ExitStack() as until_the_end:
            # An engine's own generator goes back for the looks, and at the end forward again.
            with engine.setting("repeatable"):
                (loss, aux), gradient, finish = self._evaluate_first(is_watched)
                until_the_end.enter_context(engine.setting("repeatable"))
            with offering(self):
                update(loss, gradient)
        finish()
        return loss, aux

    def _evaluate_first(self, is_watched: bool) -> tuple[Any, list[Tensor], Callable[[], None]]:
        """Returns the result, the scaled gradient, and a function that makes the held writes happen."""
        pure = functional(self.function, self.weights, differentiated_by=self.label, are_own=True)
        scopes: list[Scope] = []

        def of_values(*values: Tensor) -> tuple[Any, ...]:
            (loss, aux), scope = pure(values)
            require_reads(self.weights, scope.reads)
            scopes.append(scope)
            return loss, aux, scope.new_values(), scope.added_losses()

        point = list(map(current_value, self.weights))
        seed = (
            None if shard_of_step() else lambda value: (self._cotangent(value[0]), None, None, None)
        )
        (loss, aux, new_values, added), pull = linearize(of_values, point, is_watched, seed)
        loss, gradient = self._with_gradient(loss, lambda dy: pull((dy, None, None, None)))
        scope, trained, state_values = scopes[0], set(map(id, self.weights)), []
        _, sources = scope.take_losses(are_counted=True)
        for (variable, _), value in zip(scope.written.values(), new_values, strict=True):
            if id(variable) in trained:  # The update starts from what a layer has assigned.
                assign_here([variable], [value])
            else:
                self._state.append(variable)
                state_values.append(ops.copy(value))  # It may be a weight's own memory.

        def finish() -> None:
            plugin().assign(self._state, state_values)
            add_losses(sources, added)

        return (loss, aux), gradient, finish

    def value_and_grad(self, values: Tensors) -> tuple[Tensor, list[Tensor]]:
        def loss_at(*values: Tensor) -> list[Tensor]:
            return [self._look(self.function, self.weights, values)[0]]

        (loss,), pull = plugin().vjp(loss_at, values)
        # A custom gradient may read a weight on the way back.
        at_values = Scope(zip(self.weights, values, strict=True))
        loss, gradient = self._with_gradient(loss, lambda dy: at_values.run(pull, [dy]))
        return loss, self._unscaled(gradient)

    def hvp(self, tangents: Tensors) -> list[Tensor]:
        def scaled_loss() -> Tensor:
            loss, _ = self.function()
            return loss * self._cotangent(loss)

        return self._unscaled(self._look(lambda: hvp(scaled_loss, (), tangents, self.weights)))

    def _look(
        self, f: Callable[[], Any], weights: Sequence[keras.Variable] = (), values: Tensors = ()
    ) -> Any:
        """Returns `f()` with these values in the weights, and drops its writes and added losses."""
        # A look may be in a branch, and state can be advanced only in the trace that holds its value.
        state = self._state if plugin().is_tracing() else []
        pure = functional(f, [*weights, *state], differentiated_by=self.label)
        with plugin().setting("repeatable"):
            result, scope = pure([*values, *map(present_value, state)])
        scope.take_losses()
        return result

    def _with_gradient(
        self, loss: Tensor, pull: Callable[[Tensor], Tensors]
    ) -> tuple[Tensor, list[Tensor]]:
        """The loss and its scaled gradient, over the rows of all replicas."""
        if (shard := shard_for(loss)) is not None:
            loss, pull = over_replicas(loss, pull, shard)
        return loss, list(for_gradients(pull)(self._cotangent(loss)))

    def _cotangent(self, loss: Tensor) -> Tensor:
        return cast(1.0 if self.scale is None else self.scale, dtype_of(loss))

    def _unscaled(self, gradient: Tensors) -> list[Tensor]:
        """Divides by the loss scale. An overflow becomes NaN, which clipping can't hide."""
        if self.scale is None:
            return list(gradient)
        unscaled = (x / cast(self.scale, dtype_of(x)) for x in gradient)
        return [ops.where(ops.isfinite(x), x, cast(np.nan, dtype_of(x))) for x in unscaled]


def present_value(variable: keras.Variable) -> Tensor:
    """A copy of what a read finds, which no later assignment in a graph can overtake."""
    return ops.copy(plugin().as_value(current_value(variable)))
