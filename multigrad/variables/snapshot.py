"""The snapshot: the values of some variables, to go back to."""

from collections.abc import Iterable

import keras
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor


class Snapshot:
    """The values that the variables had when they were added."""

    def __init__(self, variables: Iterable[keras.Variable] = ()) -> None:
        self.variables: list[keras.Variable] = []
        self._values: list[Tensor] = []
        self.add(variables)

    def add(self, variables: Iterable[keras.Variable]) -> None:
        new = list(variables)
        values = list(
            map(plugin().read, new)
        )  # First, so that a failure leaves the two lists alike.
        self._values += values
        self.variables += new

    def renewed(self) -> "Snapshot":
        """Takes the variables' present values into this snapshot, and returns it."""
        self._values = plugin().read_again(self.variables, self._values)
        return self

    def restore(self) -> None:
        plugin().assign(self.variables, self._values)
