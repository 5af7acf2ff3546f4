"""Makes the `train_function`, `test_function` and `predict_function` of a `multigrad.Model`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from multigrad.base.keras_internals import Untracked, with_attribute
from multigrad.base.stateless_trainer import IS_STATELESS
from multigrad.engine.plugin import plugin
from multigrad.training.own_step import OwnStepFunction
from multigrad.training.stateless import StatelessStep
from multigrad.variables.models import compiled_optimizer, has_own_step, optimizers_of
from multigrad.variables.step import Kind, Step, keep_whole

_NO_LOGS = "<no logs>"


def make_function(model: Any, kind: Kind, make_as_keras: Callable[..., Any], force: bool) -> Any:
    """Returns the model's step function, made anew if its optimizers, weights or settings changed."""
    attribute = f"{kind}_function"
    # Validation must see the Python values that training sees, so it follows the same rules.
    is_own = has_own_step(model, kind) or has_own_step(model)
    made_for = f"_multigrad_{kind}_made_for"
    if is_own and kind == "train":
        compiled_optimizer(model)
    # A compiled step would go on with an optimizer that was replaced, or a frozen layer.
    if is_own:
        parts = [*optimizers_of(model).values(), *model.trainable_variables]
        parts += [bool(model.run_eagerly), bool(model.jit_compile)]
        earlier = vars(model).get(made_for, Untracked([])).value
        force = force or list(map(id, earlier)) != list(map(id, parts))
        vars(model)[made_for] = Untracked(parts)
    if force or getattr(model, attribute) is None:
        setattr(model, attribute, _new_step(model, kind, is_own, make_as_keras))
    return getattr(model, attribute)


def _new_step(
    model: keras.Model, kind: Kind, is_own: bool, make_as_keras: Callable[..., Any]
) -> Step:
    """Has Keras make its step function around the user's step, or around Keras's own if there is none."""
    plugin("multigrad.Model")
    keep_whole(model)
    if is_own and IS_STATELESS:
        return StatelessStep(model, kind)
    name = f"{kind}_step"

    def run(*args: Any) -> Any:  # Some of Keras's trainers look the step up only when it runs.
        with with_attribute(model, name, method):
            result = function(*args)
        return {} if isinstance(result, dict) and _NO_LOGS in result else result

    def with_some_log(data: Any) -> Any:  # A graph can't carry empty logs round its loop.
        logs = own(data)
        return {_NO_LOGS: ops.zeros(())} if isinstance(logs, dict) and not logs else logs

    if is_own:
        step: Step = (own_function := OwnStepFunction(model, kind, run))
        own, method = own_function.own, with_some_log
    else:
        step = Step(model, kind, run)
        method = functools.partial(getattr(keras.Model, name), model)
    if keras.config.is_nnx_enabled() and IS_STATELESS and kind != "predict":
        # There, Keras would take the class's step.
        function = plugin().trainer_function(model, method)
        return step
    with with_attribute(model, name, method):
        make_as_keras(force=True)
    made = getattr(model, f"{kind}_function")
    function = made.function if isinstance(made, Step) else made
    return step
