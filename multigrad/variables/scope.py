"""Runs code with other values in some variables, and notes what it reads and writes."""

from collections.abc import Callable, Iterable

import keras
from multigrad.engine.rule import Tensor


class VariableScope(keras.StatelessScope):
    """A block in which no variable changes, and each use of one is noted.

    A read finds what the block wrote, or else the entry of `values`, or else what it would have
    found outside the block.

    Args:
        values: Pairs of a variable and the tensor that stands in for it.
        on_use: Called at each read and write, with the variable and whether the block has written
            it. It may raise.

    Attributes:
        reads: By `id`, the variables that were read before any write.
        writes: By `id`, each variable that was assigned, with its last value.
        losses: What was passed to `add_loss`.
    """

    def __init__(
        self,
        values: Iterable[tuple[keras.Variable, Tensor]] = (),
        on_use: Callable[[keras.Variable, bool], None] | None = None,
    ) -> None:
        super().__init__(list(values), collect_losses=True)
        self.on_use = on_use
        self.reads: dict[int, keras.Variable] = {}
        self.writes: dict[int, tuple[keras.Variable, Tensor]] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        """Keras calls this for each read. `None` tells it to use the variable's own value."""
        is_written = id(variable) in self.writes
        if self.on_use:
            self.on_use(variable, is_written)
        if is_written:
            return self.writes[id(variable)][1]
        self.reads[id(variable)] = variable
        value, outer = super().get_current_value(variable), self.original_scope
        return outer.get_current_value(variable) if value is None and outer is not None else value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        """Keras calls this for each assignment."""
        if self.on_use:
            self.on_use(update[0], True)
        self.writes[id(update[0])] = update

    def would_lose_losses(self) -> bool:
        """Whether losses were added, and an enclosing scope was collecting them."""
        return bool(self.losses) and getattr(self.original_scope, "collect_losses", False)
