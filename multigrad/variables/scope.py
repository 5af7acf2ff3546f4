"""Runs code with other values in some variables, and notes what it reads and writes."""

import collections
from collections.abc import Callable, Iterable

import keras
from keras import ops
from multigrad.base.keras_internals import (
    awaits_initializer,
    current_scope,
    initialize_new_variables,
    is_building,
    outside_scopes,
    own_value,
)
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor


class VariableScope(keras.StatelessScope):
    """A block in which no variable changes, and each use of one is noted.

    A read finds what the block wrote, or else the entry of `values`, or else what it would have
    found outside the block.

    Args:
        values: Pairs of a variable and the tensor that stands in for it.
        on_use: Called at each read and write, with the variable and whether the block has written
            it. It may raise.
        is_differentiated: Whether a derivative is being taken inside the block.

    Attributes:
        reads: By `id`, the variables that were read before any write.
        writes: By `id`, each variable that was assigned, with its last value.
        write_counts: By `id`, how many times.
        losses: What was passed to `add_loss`.
    """

    def __init__(
        self,
        values: Iterable[tuple[keras.Variable, Tensor]] = (),
        on_use: Callable[[keras.Variable, bool], None] | None = None,
        *,
        is_differentiated: bool = False,
    ) -> None:
        super().__init__(list(values), collect_losses=True)
        self.on_use, self.is_differentiated = on_use, is_differentiated
        self.reads: dict[int, keras.Variable] = {}
        self.writes: dict[int, tuple[keras.Variable, Tensor]] = {}
        self.write_counts: collections.Counter[int] = collections.Counter()

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        """Keras calls this for each read."""
        is_written = id(variable) in self.writes
        if self.on_use:
            self.on_use(variable, is_written)
        if is_written:
            return self.writes[id(variable)][1]
        self.reads[id(variable)] = variable
        value, outer = super().get_current_value(variable), self.original_scope
        if value is None and outer is not None:
            value = outer.get_current_value(variable)
        if value is None and awaits_initializer(variable) and not is_building():
            with plugin().outside_traces():  # For a layer that is built at its first call.
                initialize_new_variables()
        return own_value(variable) if value is None else value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        """Keras calls this for each assignment."""
        variable, value = update
        if self.on_use:
            self.on_use(variable, True)
        # No gradient flows through an assignment. A weight keeps its own, as a real variable does.
        if not variable.trainable:
            value = ops.stop_gradient(value)
        elif self.is_differentiated:
            old = self.get_current_value(variable)
            value = ops.stop_gradient(value) + (old - ops.stop_gradient(old))
        self.writes[id(variable)] = variable, value
        self.write_counts[id(variable)] += 1

    def pass_on(self, variable: keras.Variable, value: Tensor) -> None:
        """Makes a write that this scope has seen happen outside it."""
        if self.original_scope is not None:
            return self.original_scope.add_update((variable, value))
        with outside_scopes():
            return plugin().assign([variable], [ops.stop_gradient(value)])

    def would_lose_losses(self) -> bool:
        """Whether losses were added, and an enclosing scope was collecting them."""
        return bool(self.losses) and getattr(self.original_scope, "collect_losses", False)


def current_value(variable: keras.Variable) -> Tensor:
    """What a read would find, before any cast for mixed precision."""
    if current_scope() is None and (value := own_value(variable)) is not None:
        return plugin().as_tensor(value)
    with VariableScope() as scope:
        value = scope.get_current_value(variable)
    return plugin().as_tensor(variable if value is None else value)  # `None` while Keras builds.


def writes_are_held() -> bool:
    """Whether an assignment would stay in a scope, and not reach its variable."""
    scope = current_scope()
    while scope is not None and getattr(scope, "passes_writes_on", False):
        scope = scope.original_scope
    return scope is not None


class CarryScope(VariableScope):
    """For a loop's body. The loop carries what is written to `values` on to its next round."""


def is_carried(variable: keras.Variable) -> bool:
    scope = current_scope()
    while scope is not None and not isinstance(scope, CarryScope):
        scope = scope.original_scope
    return scope is not None and id(variable) in scope.state_mapping
