"""Runs a step that assigns variables under Keras's JAX trainer, which passes state in and out."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from jax.extend.core import jaxpr_as_fun
from multigrad.extend import Tensor
from multigrad.extend._bundled import Interception, OwnStep, VariableScope, current_value

from multigrad_jax.held_state import put_back
from multigrad_jax.versions import take_execution, trainer_function

_CONDITIONALS = Interception((jax.lax, "cond"))
_ASSIGNED_IN_LOOP = (
    "On JAX, a step can't assign a variable inside `ops.scan`, a traced loop or `keras.remat`. Use a "
    "Python loop, or return the value and assign it outside."
)
State = tuple[list[Tensor], ...]


class StepFunction:
    """Takes and returns Keras's state. It carries the variables that are not in it by itself."""

    def __init__(self, step: OwnStep) -> None:
        self.step, self.model = step, step.model
        if step.kind == "train" and self.model.optimizer is None:
            raise ValueError(
                "On JAX, Keras's `fit` fails with `optimizer=None`. Leave that argument out."
            )
        self.function: Callable[..., Any] | None = None
        self.others: list[keras.Variable] = []

    def __call__(self, state: State, batches: Iterator[Any]) -> tuple[Any, State]:
        model = self.model
        try:
            if self.function is None or model.run_eagerly or not model.jit_compile:
                return self._run_while_variables_may_appear(state, batches)
            return self._run(state, batches)
        except jax.errors.UnexpectedTracerError as error:
            raise NotImplementedError(_ASSIGNED_IN_LOOP) from error

    def _run(self, state: State, batches: Iterator[Any]) -> tuple[Any, State]:
        assert self.function is not None
        count = len(state[1])
        carried = (state[0], [*state[1], *(each._value for each in self.others)], *state[2:])
        result, new = self.function(carried, batches)
        for variable, value in zip(self.others, new[1][count:], strict=True):
            variable._value = value  # Without the checks of `assign`, which would slow each step.
        return result, (new[0], new[1][:count], *new[2:])

    def _run_while_variables_may_appear(self, state: State, batches: Iterator[Any]) -> Any:
        """Optimizers and metrics are built at their first use, which changes the state's form."""
        model = self.model
        put_back(model, state)
        model._jax_state = None
        execution = take_execution(model, batches)
        if model.jit_compile and not model.run_eagerly:
            jax.eval_shape(lambda: trainer_function(model, self._rehearse)((), iter(execution)))
            known = {id(variable) for group in self._groups() for variable in group}
            self.others = [each for each in self.step.variables() if id(each) not in known]
            self.function = self.step.guarded(self._compiled(self._pure, self._shardings()))
            return self._run(self._values(), iter(execution))
        with VariableScope() as scope:
            result, _ = self._compiled(lambda _, data: (self._with_branches(data), ()))(
                (), iter(execution)
            )
        if any(isinstance(value, jax.core.Tracer) for _, value in scope.writes.values()):
            raise NotImplementedError(_ASSIGNED_IN_LOOP)
        for variable, value in scope.writes.values():
            variable.assign(value)
        return result, self._values()

    def _compiled(self, function: Callable[..., Any], shardings: Any = None) -> Any:
        return trainer_function(self.model, function, shardings, self.step.kind == "predict")

    def _rehearse(self, _: Any, data: Any) -> tuple[Any, Any]:
        self.step.build(data)
        with _traced_copies(self.step.variables()):
            self._with_branches(data)
        return None, ()

    def _pure(self, state: State, data: Any) -> tuple[Any, State]:
        groups = self._groups(self.others)
        pairs = zip(itertools.chain(*groups), itertools.chain(*state), strict=True)
        with VariableScope(pairs) as scope:
            result = self._with_branches(data)
        for key in scope.writes.keys() - scope.state_mapping.keys():
            raise ValueError(
                f"The step first used {scope.writes[key][0].path!r} on a batch of a new shape, when "
                "its state was fixed already. Build that optimizer or metric before `fit`."
            )
        return result, tuple([scope.get_current_value(each) for each in group] for group in groups)

    def _with_branches(self, data: Any) -> Any:
        with _CONDITIONALS.by(functools.partial(_cond, self.model.non_trainable_variables)):
            return self.step(data)

    def _groups(self, others: Sequence[keras.Variable] = ()) -> list[list[keras.Variable]]:
        model, kind = self.model, self.step.kind
        groups = [model.trainable_variables, [*model.non_trainable_variables, *others]]
        if kind == "train":
            groups.append(model.optimizer.variables)
        return groups if kind == "predict" else [*groups, model.metrics_variables]

    def _values(self) -> State:
        return tuple([variable.value for variable in group] for group in self._groups())

    def _shardings(self) -> Any:
        if keras.distribution.distribution() is None:
            return None
        groups = self._groups(self.others)
        return None, tuple([variable.value.sharding for variable in group] for group in groups)


def _traced_copies(variables: Sequence[keras.Variable]) -> VariableScope:
    """State and seeds can be advanced only in the trace that their values belong to."""
    return VariableScope([(each, jax.numpy.copy(current_value(each))) for each in variables])


def _cond(
    state: Sequence[keras.Variable],
    proceed: Callable[..., Any],
    pred: Any,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    **kwargs: Any,
) -> Any:
    """`lax.cond` for branches that assign variables, whose new values become further results."""
    if operands or kwargs:  # Not `keras.ops.cond`.
        return proceed(pred, true_fun, false_fun, *operands, **kwargs)
    written: dict[int, keras.Variable] = {}

    def traced(function: Callable[[], Any]) -> Callable[[], Any]:
        def pure() -> tuple[Any, dict[int, Tensor]]:
            with _traced_copies(state) as scope:
                result = function()
            if scope.losses:
                raise NotImplementedError("On JAX, a loss can't be added inside `ops.cond`.")
            written.update({key: variable for key, (variable, _) in scope.writes.items()})
            return result, {key: value for key, (_, value) in scope.writes.items()}

        program, shapes = jax.make_jaxpr(pure, return_shape=True)()

        def branch() -> tuple[Any, list[Tensor]]:
            result, new = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(program)())
            return result, [new[k] if k in new else current_value(v) for k, v in written.items()]

        return branch

    result, values = proceed(pred, traced(true_fun), traced(false_fun))
    for variable, value in zip(written.values(), values, strict=True):
        variable.assign(value)
    return result
