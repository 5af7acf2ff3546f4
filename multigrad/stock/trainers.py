"""Makes Keras's own step and its optimizers treat variables alike on every backend."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base import hooks
from multigrad.base.errors import Unsupported
from multigrad.base.frames import running_loops
from multigrad.base.keras_internals import (
    current_scope,
    in_layer_call,
    in_scope,
    is_building,
    own_value,
    set_own_values,
    weights_of,
)
from multigrad.base.mode import Block, changed, mode
from multigrad.base.stateless_trainer import IS_STATELESS, is_ahead, sync_variables
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import Tensor
from multigrad.variables.compiled_code import (
    apply_to_values,
    keeps_old_values,
    made_outside,
)
from multigrad.variables.models import build_on_weights, require_loss
from multigrad.variables.scope import Scope, current_value, with_gradient_of, writes_are_held

_Models = weakref.WeakValueDictionary[int, keras.Model]  # By `id`, since one may define `==`.
# By the `id` of a variable, the models whose compiled steps hold its value as a constant.
_frozen_in: dict[int, _Models] = {}
_assigning = _Models()  # Those in which a layer assigns to a trainable weight in inference.


def _apply(
    proceed: Callable[..., Any],
    optimizer: Any,
    grads: Sequence[Any],
    trainable_variables: Any = None,
) -> Any:
    """As on JAX, each gradient is dense, that of an unused weight is zero, and a read is a value."""
    given = trainable_variables if trainable_variables is None else list(trainable_variables)
    weights = weights_of(optimizer) if given is None else given
    if len(grads) == len(weights) and any(x is not None for x in grads):
        pairs = zip(grads, weights, strict=True)
        grads = [ops.zeros(w.shape, w.dtype) if x is None else _dense(x) for x, w in pairs]
    if mode().is_applying or writes_are_held():
        return proceed(optimizer, grads, given)
    return run_as_written(_apply_in_place, proceed, optimizer, grads, given)


def _apply_in_place(apply: Callable[..., Any], optimizer: Any, grads: Any, weights: Any) -> Any:
    is_alone = plugin().replicas.position()[1] == 1
    if weights and not optimizer.built and is_alone:  # A graph would lose what `build` assigns.
        made_outside(build_on_weights, optimizer, weights)
    if not keeps_old_values(optimizer):
        return apply(optimizer, grads, weights)
    if not is_alone:
        raise Unsupported.of(
            "replicas",
            f"On replicas, Keras's own step gives {type(optimizer).__name__} new values where it "
            "means the old ones. Use another optimizer, or a step of a `multigrad.Model`.",
        )
    with changed(is_applying=True), hooks.VARIABLE_KEYS.by(functools.partial(in_scope, None)):
        return apply_to_values(apply, optimizer, grads, weights)


def _dense(gradient: Any) -> Tensor:
    return plugin().as_tensor(gradient) if hasattr(gradient, "dense_shape") else gradient


def _stateless_step(proceed: Callable[..., Any], model: keras.Model, *args: Any) -> Any:
    """What a layer assigns to a trainable weight replaces it, and gets the gradient in its place."""
    assigned: dict[int, Tensor] = {}

    def update(
        apply: Callable[..., Any], optimizer: Any, state: Any, grads: Any, values: Any
    ) -> Any:
        pairs = zip(weights_of(optimizer), values, strict=True) if assigned else ()
        return apply(optimizer, state, grads, [assigned.pop(id(w), x) for w, x in pairs] or values)

    with _noting_writes(assigned), hooks.STATELESS_UPDATES.by(update):
        return proceed(model, *args)


def _stateless_inference(
    proceed: Callable[..., Any], model: keras.Model, state: Any, data: Any
) -> Any:
    assigned: dict[int, Tensor] = {}
    with _noting_writes(assigned):
        result = proceed(model, state, data)
    for index, weight in enumerate(model.trainable_variables if assigned else ()):
        state[0][index] = assigned.get(
            id(weight), state[0][index]
        )  # The trainer hands this list on.
        _assigning[id(model)] = model
    return result


def _sync(proceed: Callable[..., None], model: keras.Model) -> None:
    loop = next(running_loops(("predict", "predict_on_batch")), None)
    if loop and loop.model is model and id(model) in _assigning and is_ahead(model):
        set_own_values(zip(model.trainable_variables, loop.local("state")[0], strict=True))
    proceed(model)


def _noting_writes(assigned: dict[int, Tensor]) -> Block:
    """A block that notes, by their `id`, the trainable weights that layers assign in Keras's step."""

    def write(assign: Callable[..., Any], variable: keras.Variable, value: Any) -> Any:
        outer = current_scope()  # A layer may open a scope of its own, whose writes stay there.
        is_trainer_s = outer and type(outer) is keras.StatelessScope and not outer.original_scope
        if variable.trainable and in_layer_call() and is_trainer_s:
            old = current_value(variable)
            (scope := Scope()).run(plugin().assign, [variable], [value], as_constants=True)
            (assigned[id(variable)],) = scope.new_values()
            value = with_gradient_of(old, assigned[id(variable)])
        return assign(variable, value)

    return hooks.WRITES.by(write)


def _ordered_step(proceed: Callable[..., Any], model: keras.Model, *args: Any) -> Any:
    """In a graph, no weight may be updated before each gradient has read it."""

    def read(value_of: Callable[..., Tensor], variable: keras.Variable) -> Tensor:
        value = value_of(variable)
        return plugin().as_value(value) if variable.trainable and in_layer_call() else value

    if not plugin().is_tracing():
        return proceed(model, *args)
    with hooks.READS.by(read):
        return proceed(model, *args)


def _read(proceed: Callable[..., Tensor], variable: keras.Variable) -> Tensor:
    _refill(variable)
    return proceed(variable)


def _write(proceed: Callable[..., Any], variable: keras.Variable, value: Any) -> Any:
    _refill(variable)
    if current_scope() is None:
        for model in list(_frozen_in.pop(id(variable), _Models()).values()):
            _compile_again(model)
    return proceed(variable, value)


def _refill(variable: keras.Variable) -> None:
    """Syncs an emptied variable first, or the trainer would overwrite what a callback assigns to it."""
    is_old = own_value(variable) is None or (_assigning and not plugin().is_tracing())
    if is_old and current_scope() is None and not mode().is_refilling:
        with changed(is_refilling=True):
            sync_variables()


def _scoped_read(proceed: Callable[..., Any], scope: Any, variable: keras.Variable) -> Any:
    """Notes a variable that a step reads, but doesn't get from its trainer."""
    value = proceed(scope, variable)
    if value is None and own_value(variable) is not None and not is_building():
        for model in [loop.model for loop in running_loops(None)] if plugin().is_tracing() else ():
            optimizer = getattr(model, "optimizer", None)
            carried = [
                *model.variables,
                *model.metrics_variables,
                *getattr(optimizer, "variables", ()),
            ]
            if not any(each is variable for each in carried):
                _frozen_in.setdefault(id(variable), _Models())[id(model)] = model
    return value


def _compile_again(model: keras.Model) -> None:
    sync_variables()  # On several devices, the trainer reads their layouts.
    for kind in ("train", "test", "predict"):
        if getattr(model, f"{kind}_function") is not None:
            getattr(model, f"make_{kind}_function")(force=True)


def _with_rnn_states(proceed: Callable[..., list[keras.Variable]], layer: keras.Layer) -> Any:
    variables = proceed(layer)
    if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.states is not None:
        listed = set(map(id, variables))
        variables += [each for each in keras.tree.flatten(layer.states) if id(each) not in listed]
    return variables


HANDLERS: dict[hooks.Hook, hooks.Handler] = {
    hooks.UPDATES: _apply,
    hooks.STOCK_STEPS: _ordered_step,
}
if IS_STATELESS:
    HANDLERS |= {
        hooks.STOCK_STEPS: _stateless_step,
        hooks.STOCK_INFERENCE: _stateless_inference,
        hooks.STATE_SYNCS: _sync,
        hooks.TOTAL_LOSSES: require_loss,
        hooks.READS: _read,
        hooks.WRITES: _write,
        hooks.SCOPED_READS: _scoped_read,
        hooks.LISTED_VARIABLES: _with_rnn_states,
    }
