"""Runs an own step, which assigns variables, under a trainer that passes state in and out."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import own_value, set_own_value
from multigrad.base.stateless_trainer import (
    State,
    as_executions,
    put_back,
    take_execution,
    trainer_function,
)
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.training.own_step import OwnStepFunction, symbols_of
from multigrad.variables.functional import functional
from multigrad.variables.models import is_built, variables_of_run
from multigrad.variables.scope import current_value
from multigrad.variables.step import Kind


class StatelessStep(OwnStepFunction):
    """Takes and returns the trainer's state. It carries the variables that are not in it by itself."""

    def __init__(self, model: keras.Model, kind: Kind) -> None:
        if kind == "train" and model.optimizer is None:
            raise ValueError(
                "On JAX, Keras's `fit` fails with `optimizer=None`. Leave that argument out."
            )
        super().__init__(model, kind, self._run_eagerly)
        self._returned: State = ()
        self._order: Sequence[Sequence[keras.Variable]] = ()
        self.others: list[keras.Variable] | None = None  # Known once the step has been compiled.

    def run(self, state: State, batches: Iterator[Any]) -> tuple[Any, State]:
        result, state = self._run_with_others(state, as_executions(self.model, batches))
        self._returned = state
        return result, state

    def _hand_over(self, path: str, *args: Any) -> Any:
        """If a layer was frozen, the state that this returned is no longer in the model's order."""
        state, batches = args
        if state is self._returned:
            for variable, value in zip(
                *map(itertools.chain.from_iterable, (self._order, state)), strict=True
            ):
                set_own_value(variable, value)
            state = self._state()
        return super()._hand_over(path, state, batches)

    def _run_with_others(self, state: State, batches: Iterator[Any]) -> tuple[Any, State]:
        model = self.model
        if model.run_eagerly or not model.jit_compile:
            put_back(model, state)
            outcome = super().run(state, batches)
            self._order = self._groups()
            return outcome
        if self.others is None:
            put_back(model, state)
            batches = iter(self._compile(take_execution(model, batches)))
            state = self._state()
        others, count = self.others or (), len(state[1])
        carried = (state[0], [*state[1], *map(own_value, others)], *state[2:])
        result, new = super().run(_unshared(carried), batches)
        for variable, value in zip(others, new[1][count:], strict=True):
            set_own_value(variable, value)
        return result, (new[0], new[1][:count], *new[2:])

    def _run_eagerly(self, _: State, batches: Iterator[Any]) -> tuple[Any, State]:
        """The writes are held, so that a step that fails makes none."""
        function = self._looped(lambda _, data: (self.own(data), ()))
        (result, _), scope = functional(function)([], (), batches)
        scope.pass_on(scope.new_values())
        return result, self._state()

    def _compile(self, execution: list[Any]) -> list[Any]:
        """Optimizers and metrics are built at their first use, so the step is first run for shapes."""

        def rehearse(data: Any) -> None:
            variables = variables_of_run(self.model)
            # State and seeds can be advanced only in the trace that their values belong to.
            copies = [ops.copy(current_value(variable)) for variable in variables]
            functional(self.own, variables)(copies, data)

        if not is_built(self.model):  # In Keras's NNX mode, a trace can't build a layer.
            batches: list[Any] = []
            self._trace(lambda data: batches.append(symbols_of(data)), execution)
            self.own.build(batches[0])
        self._trace(rehearse, execution)
        known = set(map(id, itertools.chain(*self._groups())))
        others = [each for each in variables_of_run(self.model) if id(each) not in known]
        self.use(self._looped(self._pure, self._groups(others)))
        self.others, self._order = others, self._groups()
        return execution

    def _trace(self, step: Callable[[Any], object], execution: list[Any]) -> None:
        function = trainer_function(self.model, lambda _, data: (step(data), ()))
        plugin().compile(lambda: function((), iter(execution)), "shapes")()

    def _pure(self, state: State, data: Any) -> tuple[Any, State]:
        groups = self._groups(self.others or ())
        pure = functional(self.own, list(itertools.chain(*groups)))
        result, scope = pure(list(itertools.chain(*state)), data)
        if new := scope.written.keys() - scope.state_mapping.keys():
            raise RefusedValue.of(
                "step",
                f"The step first used {scope.written[new.pop()][0].path!r} on a batch of a new shape, "
                "when its state was fixed already. Build that optimizer or metric before `fit`.",
            )
        return result, tuple(list(map(scope.get_current_value, group)) for group in groups)

    def _looped(self, function: Any, groups: Sequence[Sequence[keras.Variable]] = ()) -> Any:
        return trainer_function(self.model, function, groups, self.kind == "predict")

    def _groups(self, others: Sequence[keras.Variable] = ()) -> list[list[keras.Variable]]:
        model = self.model
        groups = [model.trainable_variables, [*model.non_trainable_variables, *others]]
        if self.kind == "train":
            groups.append(model.optimizer.variables)
        return groups if self.kind == "predict" else [*groups, model.metrics_variables]

    def _state(self) -> tuple[list[Tensor], ...]:
        return tuple([variable.value for variable in group] for group in self._groups())


def _unshared(state: State) -> State:
    """After `a.assign(b)`, both hold one array, and the compiled step can consume it only once."""
    values = list(itertools.chain(*state))
    if len(set(map(id, values))) == len(values):
        return state
    return tuple(list(map(ops.copy, group)) for group in state)
