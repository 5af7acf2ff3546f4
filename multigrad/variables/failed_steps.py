"""Keeps a model whole when host code fails in one of its steps.

A failed step loses the weights on JAX, and leaves them or the layers' state half updated on the
other engines. Keras tells no layer that a step is about to begin, which is the time to prepare. So
once a program has host code, each new step function of any model gets a guard.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras
from multigrad.engine.host_calls import host_activity, original_error, raising_original_errors
from multigrad.engine.plugin import plugin
from multigrad.variables.models import build_optimizer, has_own_step, variables_of_run
from multigrad.variables.watch import being_trained


@functools.cache
def guard_all_models() -> None:
    for kind in ("train", "test", "predict"):
        name = f"make_{kind}_function"
        setattr(keras.Model, name, _then_guard(getattr(keras.Model, name), kind))


def _then_guard(make: Callable[..., Any], kind: str) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_guarded(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        attribute = f"{kind}_function"
        old = getattr(model, attribute)
        result = make(model, *args, **kwargs)
        if (new := getattr(model, attribute)) is not old:
            setattr(model, attribute, guarded(model, kind, new))
        return result

    return make_guarded


def guarded(model: keras.Model, kind: str, step: Callable[..., Any]) -> Callable[..., Any]:
    """`kind` is "train", "test" or "predict"."""
    return step if isinstance(step, _Guard) else _Guard(model, kind, step)


class _Guard:
    """Protects a function's first step, and the later ones only once a step has called the host."""

    def __init__(self, model: keras.Model, kind: str, step: Callable[..., Any]) -> None:
        self.model, self.step = model, step
        self.trains, self.is_own = kind == "train", has_own_step(model, kind)
        self.has_run = self.calls_host = False
        self.variables: list[keras.Variable] = []

    def __call__(self, *args: Any) -> Any:
        activity = host_activity()
        try:
            if not self.has_run or self.calls_host:
                return self._protected(args)
            try:
                return self.step(*args)
            except BaseException as error:
                if host_activity() == activity:
                    raise
                self._raise_unprotected(error)
        finally:
            self.calls_host |= host_activity() != activity

    def _raise_unprotected(self, error: BaseException) -> NoReturn:
        """Only an eager step can reach the host for the first time after the first step."""
        original = original_error(error, before=None)
        original.add_note(
            "This model had not called the host before, so this one step had no snapshot. Its "
            "layers' state may have advanced. `multigrad.callbacks.RollBackOnError` covers that."
        )
        raise original from original.__cause__

    def _protected(self, args: Sequence[Any]) -> Any:
        if not self.has_run:
            self._prepare()
        with raising_original_errors(), being_trained(self.trained):
            result = self.guarded(*args)
        if not self.has_run:
            self._prepare()  # On TensorFlow, the first step may have made variables.
            self.has_run = True
        return result

    def _prepare(self) -> None:
        model = self.model
        if self.trains:
            build_optimizer(model)
        variables = variables_of_run(model)
        if not self.trains and not self.is_own:  # Only an own step can reach an optimizer there.
            variables = [*model.variables, *model.metrics_variables]
        if len(variables) != len(self.variables) or not variables:
            self.variables = variables
            self.trained = set(map(id, model.trainable_variables)) if self.trains else set()
            self.guarded = plugin().guard_step(model, self.step, variables)
