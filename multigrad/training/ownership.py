"""Tells the variables that a step uses apart: the model's own, and others."""

import keras
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import own_value
from multigrad.base.stateless_trainer import IS_STATELESS
from multigrad.engine.shards import shard_of_step
from multigrad.variables.compiled_code import made_outside
from multigrad.variables.models import variables_of_run
from multigrad.variables.step import Step
from multigrad.variables.usage import Usage


class Ownership:
    """Watches a step's variables: lists the outside ones that it assigns, and snapshots new ones."""

    def __init__(self, step: Step, label: str) -> None:
        self.step, self.model, self.label = step, step.model, label
        self.usage = Usage(self._note_read, self._note_write)
        self._others_read: list[keras.Variable] = []
        self.take_stock()

    def take_stock(self) -> None:
        """Records which variables the model has now."""
        self._weights = set(map(id, self.model.variables))
        self._owned = set(map(id, variables_of_run(self.model)))

    def refuse_new_weights(self) -> None:
        for variable in self.model.variables:
            if id(variable) not in self._weights:
                raise RefusedValue.of(
                    "step",
                    f"{self.label} created the weight {variable.path!r}. Build each layer before "
                    "`fit`, with a `keras.Input`, its `build`, or a call.",
                )

    def take_constants(self) -> list[keras.Variable]:
        """Returns the outside variables that the step has read since the last call, and never assigned."""
        reads, self._others_read = self._others_read, []
        return [each for each in reads if id(each) not in self.usage.written]

    def _note_read(self, variable: keras.Variable) -> None:
        if not self._owns(variable):
            self._others_read.append(variable)

    def _note_write(self, variable: keras.Variable) -> None:
        if not self._owns(variable):
            self._refuse_on_several_devices(variable)
            self.step.others.append(variable)
        is_kept = (
            IS_STATELESS or own_value(variable) is None or self.step.has_in_snapshots(variable)
        )
        if not is_kept:
            made_outside(self.step.new_variables.add, [variable])

    def _owns(self, variable: keras.Variable) -> bool:
        if id(variable) not in self._owned:
            self.refuse_new_weights()
            self._owned.update(map(id, variables_of_run(self.model)))  # An optimizer may be new.
        return id(variable) in self._owned

    def _refuse_on_several_devices(self, variable: keras.Variable) -> None:
        if shard_of_step() is not None or keras.distribution.distribution() is not None:
            raise RefusedValue.of(
                "replicas",
                f"{self.label} assigns the variable {variable.path!r}, which the model doesn't own, so "
                "it isn't kept alike on the devices. Make it, or its layer, metric or optimizer, an "
                "attribute of the model, and list a metric in any `metrics` property. For random numbers, "
                "pass `seed=` a `keras.random.SeedGenerator` that is an attribute.",
            )
