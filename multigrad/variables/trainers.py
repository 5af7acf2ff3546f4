"""Runs `fit`, `evaluate`, `predict` and the `_on_batch` methods from inside a scope or a transform.

Keras's trainers work on the variables themselves. JAX's empties them, and a scope would hold back the
refill. A step that is compiled in a scope would keep the scope's values for ever. So the trainer runs
outside every scope. Where a scope has other values or holds writes, the trainer gets copies of the
values, and the scope is then told what changed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import ops
from multigrad.base.errors import Unsupported
from multigrad.base.hooks import STEP_FUNCTIONS, TRAINERS, Handler, Hook
from multigrad.base.keras_internals import (
    current_scope,
    in_scope,
    initialize_new_variables,
    own_value,
    set_own_values,
)
from multigrad.base.mode import Mode, changed, mode
from multigrad.base.stateless_trainer import IS_STATELESS
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import to_numpy

_REMEDY = "Call the model itself, as `model(x)`, or call that method beforehand."


def _run_outside(
    method: Callable[..., Any], model: keras.Model, /, *args: Any, **kwargs: Any
) -> Any:
    scope, outer = current_scope(), mode()
    call = functools.partial(method, model, *args, **kwargs)
    if scope is None and not outer.watches and not outer.is_rewired:
        return call()
    optimizer = getattr(model, "optimizer", None)
    found = [*model.variables, *model.metrics_variables, *getattr(optimizer, "variables", ())]
    variables = list({id(each): each for each in found}.values())
    with plugin().setting("outside traces"):
        initialize_new_variables()
    with changed(scopes=()):  # A model's metrics are not for its caller's step to own.
        values = [plugin().as_tensor(each) for each in variables]
    for watch in outer.watches:
        watch.refuse_escape((args, kwargs, values))
    _require_values(model)
    plain = Mode(is_probing=outer.is_probing, workers=outer.workers)
    with plugin().replicas.alone():  # A trainer can't start inside a replica's step.
        if scope is None or _only_passes_on(scope):
            return plain.run(in_scope, None, call)
        result, updates = plain.run(in_scope, None, _run_on_copies, call, variables, values)
    for update in updates:
        scope.add_update(update)
    return result


def _run_on_copies(
    call: Callable[[], Any], variables: list[keras.Variable], values: list[Tensor]
) -> tuple[Any, list[tuple[keras.Variable, Tensor]]]:
    """Returns the result and the changed values. The variables end as they began."""
    # A stateless trainer donates the memory of what it is given, which a pullback may still need.
    before = list(map(own_value if IS_STATELESS else plugin().read, variables))
    given = [ops.stop_gradient(ops.copy(value)) for value in values]
    try:
        _hold(variables, map(ops.copy, given))
        result = call()
        pairs = zip(variables, given, strict=True)
        return result, [(each, plugin().read(each)) for each, x in pairs if _differs(each, x)]
    finally:
        _hold(variables, before)


def _only_passes_on(scope: Any) -> bool:
    """Whether each variable has its own value here, and takes its writes."""
    while getattr(scope, "are_own", False) and not scope.written:
        scope = scope.original_scope
    return scope is None


def _hold(variables: list[keras.Variable], values: Iterable[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        if IS_STATELESS:
            set_own_values([(variable, value)])
        elif _differs(variable, value):  # torch's backward refuses a weight that has been assigned.
            variable.assign(value)


def _differs(variable: keras.Variable, value: Tensor) -> bool:
    return not ops.all(ops.equal(own_value(variable), value))


def _require_values(model: keras.Model) -> None:
    with contextlib.suppress(TypeError, NotImplementedError):  # For a tensor that is traced.
        to_numpy(ops.add(ops.zeros(()), 0))
        if mode().carried is None:  # A lazy engine computes constants even in a trace.
            return
    raise Unsupported.of(
        "compile",
        f"`predict`, `evaluate` and `fit` need real values, and one was called on {model.name!r} "
        f"in code that is being compiled. {_REMEDY} Or pass `run_eagerly=True`.",
    )


def _refuse_in_scope(
    make: Callable[..., Any], model: keras.Model, /, *args: Any, **kwargs: Any
) -> Any:
    """Refuses a trainer method that bypassed the hook, having been looked up before it was installed."""
    if current_scope() is not None:
        raise Unsupported.of(
            "step",
            f"A method such as `predict` of {model.name!r} was looked up earlier, and is called where "
            "multigrad has given the variables other values. Write `model.predict(x)` in that place.",
        )
    return make(model, *args, **kwargs)


TRAINER_HANDLERS: dict[Hook, Handler] = {
    TRAINERS: _run_outside,
    **dict.fromkeys(STEP_FUNCTIONS.values(), _refuse_in_scope),
}
