"""Makes variables in a step behave as they do on JAX.

JAX carries only a model's own variables through a step, so no backend lets it assign any other. And a
read there gives a value, which a later assignment does not change.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import is_building, own_value
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.variables.models import variables_of_run
from multigrad.variables.scope import Scope


class Ownership:
    """The model's variables, and the scope that watches a step use them.

    Args:
        on_other_read: Gets each variable from outside the model, at its first read.
    """

    def __init__(
        self, model: keras.Model, label: str, on_other_read: Callable[[keras.Variable], None]
    ) -> None:
        self.model, self.label, self.on_other_read = model, label, on_other_read
        self.others: dict[int, keras.Variable] = {}
        self.scope = Scope(writes="pass", on_read=self._read, on_write=self._write)
        self.take_stock()

    def take_stock(self) -> None:
        self.weights = set(map(id, self.model.variables))
        self.owned = set(map(id, variables_of_run(self.model)))

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls code that is not the user's. Keras's may need the engine's own variables."""
        with self.scope.paused():
            return function(*args)

    def refuse_new_weights(self) -> None:
        for variable in self.model.variables:
            if id(variable) not in self.weights:
                raise RefusedValue.of(
                    "step",
                    f"{self.label} created the weight {variable.path!r}. Build each layer before "
                    "`fit`, with a `keras.Input`, its `build`, or a call.",
                )

    def _read(self, variable: keras.Variable, value: Tensor) -> Tensor:
        if (key := id(variable)) not in self.owned and key not in self.others:
            for other in self._others_among([variable]):
                self.others[key] = other
                self.on_other_read(other)
        return plugin().as_value(value) if value is own_value(variable) else value

    def _write(self, variable: keras.Variable, value: Tensor) -> None:
        self.require(variable)
        if own_value(variable) is not None:
            plugin().copy_on_write([variable])

    def _others_among(self, variables: Sequence[keras.Variable]) -> list[keras.Variable]:
        if self.owned.issuperset(map(id, variables)) or is_building():
            return []
        self.refuse_new_weights()
        # Optimizers and metrics may be new.
        self.owned.update(map(id, variables_of_run(self.model)))
        return [each for each in variables if id(each) not in self.owned]

    def require(self, *variables: keras.Variable) -> None:
        if others := self._others_among(variables):
            raise RefusedValue.of(
                "step",
                f"{self.label} assigns the variable {others[0].path!r}, which the model doesn't own. Make "
                "it, or its layer or metric, an attribute of the model, and list a metric in any "
                "`metrics` property. For random numbers, pass `seed=` a `keras.random.SeedGenerator` "
                "that is an attribute.",
            )
