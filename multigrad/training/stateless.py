"""Runs an own step, which assigns variables, under a trainer that passes state in and out."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base.keras_internals import own_values_of, set_own_values
from multigrad.base.stateless_trainer import (
    State,
    as_executions,
    put_back,
    take_execution,
)
from multigrad.engine.plugin import plugin
from multigrad.training.own_step import OwnStepFunction, symbols_of
from multigrad.variables.functional import functional, rehearse, run_on_groups
from multigrad.variables.models import is_built, variables_of_run
from multigrad.variables.step import Kind


class StatelessStep(OwnStepFunction):
    """Keeps the values in the variables between steps, and leaves the trainer's state empty.

    So a callback can read, assign or freeze them at any time, as on any other backend.
    """

    def __init__(self, model: keras.Model, kind: Kind) -> None:
        super().__init__(model, kind, self._run_eagerly)
        self._carried: list[list[keras.Variable]] | None = None  # Known once the step is compiled.

    def __call__(self, state: State, batches: Iterator[Any]) -> tuple[Any, State]:
        if any(state):
            put_back(self.model, state)
        return super().__call__(as_executions(self.model, batches)), tuple([] for _ in state)

    def run(self, batches: Iterator[Any]) -> Any:
        if self.model.run_eagerly or not self.model.jit_compile:
            return super().run(_values(self._groups()), batches)[0]
        if self._carried is None:
            execution = take_execution(self.model, batches)
            self._carried, batches = self._compile(execution), iter(execution)
        result, state = super().run(_unshared(_values(self._carried)), batches)
        for variables, values in zip(self._carried, state, strict=True):
            set_own_values(zip(variables, values, strict=True))
        return result

    def _run_eagerly(self, _: State, batches: Iterator[Any]) -> tuple[Any, State]:
        """Runs the step uncompiled. Its writes are held until the end, so a step that fails makes none."""
        function = self._looped(lambda _, data: (self.own(data), ()))
        (result, _), scope = functional(function)([], (), batches)
        scope.pass_on(scope.new_values())
        return result, ()

    def _compile(self, execution: list[Any]) -> list[list[keras.Variable]]:
        """Compiles the step, and returns the groups of variables that it carries.

        Optimizers and metrics are built at their first use, so the step is first run for shapes.
        """

        def find_variables(data: Any) -> None:
            rehearse(functools.partial(self.own, data), variables_of_run(self.model))

        if not is_built(self.model):  # In Keras's NNX mode, a trace can't build a layer.
            batches: list[Any] = []
            self._trace(lambda data: batches.append(symbols_of(data)), execution)
            self.own.build(batches[0])
        self._trace(find_variables, execution)
        known = set(map(id, itertools.chain(*self._groups())))
        found = [*variables_of_run(self.model), *self.others]
        others = [each for each in found if id(each) not in known]
        groups = self._groups(others)
        self.use(self._looped(functools.partial(self._pure, groups), groups))
        return groups

    def _trace(self, step: Callable[[Any], object], execution: list[Any]) -> None:
        function = plugin().trainer_function(self.model, lambda _, data: (step(data), ()))
        plugin().compile(lambda: function((), iter(execution)), "shapes")()

    def _pure(
        self, groups: list[list[keras.Variable]], state: State, data: Any
    ) -> tuple[Any, State]:
        return run_on_groups(
            functools.partial(self.own, data),
            groups,
            state,
            lambda path: (
                f"The step first used {path!r} on a batch of a new shape, when its state was fixed "
                "already. Build that optimizer or metric before `fit`."
            ),
        )

    def _looped(self, function: Any, groups: Sequence[Sequence[keras.Variable]] = ()) -> Any:
        return plugin().trainer_function(self.model, function, groups, self.kind == "predict")

    def _groups(self, others: Sequence[keras.Variable] = ()) -> list[list[keras.Variable]]:
        model = self.model
        groups = [model.trainable_variables, [*model.non_trainable_variables, *others]]
        if self.kind == "train":
            groups.append(model.optimizer.variables)
        return groups if self.kind == "predict" else [*groups, model.metrics_variables]


def _values(groups: list[list[keras.Variable]]) -> State:
    return tuple(map(own_values_of, groups))


def _unshared(state: State) -> State:
    """Copies the state if two variables hold one array, which a compiled step can consume only once."""
    values = list(itertools.chain(*state))
    if len(set(map(id, values))) == len(values):
        return state
    return tuple(list(map(ops.copy, group)) for group in state)
