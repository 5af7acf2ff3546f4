"""Works with a Keras trainer that passes the variables' values in and out of a step, as JAX's does.

Such a trainer empties the variables while it runs, and keeps their values to itself as its *state*:
lists for the trainable and the other variables, and then for the optimizer's and the metrics'.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from multigrad.base.frames import running_loops
from multigrad.base.keras_internals import (
    in_stateless_scope,
    is_building,
    own_value,
    set_own_values,
    unstacked,
)

State = Sequence[Sequence[Any]]
_STEP = getattr(keras.Model, "train_step", None)  # A backend that only predicts has none.
IS_STATELESS = _STEP is not None and "state" in inspect.signature(_STEP).parameters
_HELD_STATE = f"_{keras.config.backend()}_state"
# Before Keras 3.16, this method bore the backend's name.
_SYNC = "state_sync" if hasattr(keras.Model, "state_sync") else f"{_HELD_STATE[1:]}_sync"


def sync_variables() -> None:
    """Makes variables safe to read and assign from a callback."""
    for loop in running_loops() if IS_STATELESS else ():
        getattr(loop.model, _SYNC)()


def is_ahead(model: keras.Model) -> bool:
    """Whether the model's trainer holds values that it has not yet given to the variables."""
    is_synced = getattr(model, f"{_HELD_STATE}_synced", getattr(model, "_state_synced", True))
    return bool(getattr(model, _HELD_STATE, None)) and not is_synced


def is_dropped_by_trainer(variable: keras.Variable) -> bool:
    """Whether Keras's own step is running, and would forget what is assigned to the variable."""
    if not IS_STATELESS or own_value(variable) is None or not in_stateless_scope():
        return False  # A trainer empties only what it carries.
    step = next(running_loops(("train_step", "test_step", "predict_step")), None)
    if step is None or is_building():
        return False
    carried = *step.model.variables, *step.model.metrics_variables
    return not any(each is variable for each in carried)


def refill_variables() -> None:
    """Gives emptied variables their values, as an error is about to leave the trainer with them.

    A step that fails while it is traced has not yet consumed its state.
    """
    loop = next(running_loops(), None) if IS_STATELESS else None
    if loop is not None and (state := loop.local("state")):
        set_own_values(pair for pair in _paired(loop.model, state) if own_value(pair[0]) is None)


def keep_variables_in_inference(cls: type[keras.Model]) -> None:
    """Makes the class's `predict` and `evaluate` consume copies, so other threads can read the variables."""
    name = f"_get{_HELD_STATE}"

    def take_state(model: keras.Model, **wanted: bool) -> State:
        take = getattr(super(cls, model), name)
        if wanted.get("optimizer_variables"):
            return take(**wanted)
        groups = take(**wanted | {"purge_model_variables": False})
        return tuple(list(map(keras.ops.copy, group)) for group in groups)

    if IS_STATELESS:
        setattr(cls, name, take_state)


def put_back(model: keras.Model, state: State) -> None:
    """Gives the variables this state, and keeps the trainer from writing an older one over it."""
    set_own_values(_paired(model, state))
    setattr(model, _HELD_STATE, None)


def values_in(model: keras.Model, state: State, variables: Sequence[keras.Variable]) -> list[Any]:
    """What the variables hold at the start of the step that gets this state."""
    held = {id(variable): value for variable, value in _paired(model, state)}
    return [held.get(id(variable), own_value(variable)) for variable in variables]


def own_values(variables: Sequence[keras.Variable]) -> list[Any]:
    """What the variables hold, even if a trainer has emptied them for the step that it is tracing."""
    loop = next(running_loops(), None) if IS_STATELESS else None
    if loop is not None and (state := loop.local("state")):
        return values_in(loop.model, state, variables)
    return list(map(own_value, variables))


def variables_in_state(model: keras.Model, training: bool = True) -> list[list[keras.Variable]]:
    """Returns the groups of variables that make up the state of a training step, or of a test step."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    return [*groups, *([model.optimizer.variables] if training else []), model.metrics_variables]


def _paired(model: keras.Model, state: State) -> Iterator[tuple[keras.Variable, Any]]:
    for variables, values in zip(variables_in_state(model, len(state) == 4), state, strict=False):
        if len(values) >= len(variables):  # Or else a first step has built more, and filled these.
            yield from zip(variables, values, strict=False)


@functools.cache
def stacks_batches() -> bool:
    """Whether the trainer stacks an execution's batches and compiles the step, as JAX's does from 3.16."""
    return "out_shardings" in inspect.signature(keras.Model._make_function).parameters


def as_executions(model: keras.Model, batches: Iterator[Any]) -> Iterator[Any]:
    """Wraps the batch of an `_on_batch` method, which the trainer would take for a stack of batches."""
    if model.steps_per_execution == 1 or not stacks_batches():
        return batches
    loop = next(running_loops(None), None)
    return iter([unstacked(batches)]) if loop and loop.method.endswith("_on_batch") else batches


def take_execution(model: keras.Model, batches: Iterator[Any]) -> list[Any]:
    """Takes what one call of the trainer's function would take from its iterator."""
    further = 0 if stacks_batches() else model.steps_per_execution - 1
    return [next(batches), *itertools.islice(batches, further)]


def over_batches(
    model: keras.Model, step: Callable[..., Any], concatenate: bool = False, layout: Any = None
) -> Callable[..., Any]:
    """The trainer's loop around `step(state, data)`. Only one that stacks batches takes a `layout`."""
    if stacks_batches():
        return model._make_function(step, layout, concatenate)
    return model._make_function(step, concatenate)
