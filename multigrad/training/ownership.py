"""Makes variables in a step behave as they do on JAX.

JAX carries only a model's own variables through a step, so no backend allows any other. And a read
there gives a value, which a later assignment does not change.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
from multigrad.base.flags import setting
from multigrad.base.interception import Interception
from multigrad.base.keras_internals import CONVERTERS, is_building, own_value
from multigrad.engine.plugin import plugin
from multigrad.variables.models import variables_of_run
from multigrad.variables.watch import READS, WRITES

_CONVERSIONS = Interception(*CONVERTERS)
_is_internal = contextvars.ContextVar("is_internal", default=False)


def as_keras_expects() -> contextlib.AbstractContextManager[None]:
    """A block for Keras's own updates, which need the engine's variable itself."""
    return setting(_is_internal, True)


class Ownership:
    def __init__(self, model: keras.Model, label: str) -> None:
        self.model, self.label = model, label
        self.take_stock()

    def take_stock(self) -> None:
        self.weights = set(map(id, self.model.variables))
        self.owned = set(map(id, variables_of_run(self.model)))

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with READS.by(self._read), WRITES.by(self._write), _CONVERSIONS.by(_read_now):
            yield

    def refuse_new_weights(self) -> None:
        for variable in self.model.variables:
            if id(variable) not in self.weights:
                raise ValueError(
                    f"{self.label} created the weight {variable.path!r}. Build each layer before "
                    "`fit`, with a `keras.Input`, its `build`, or a call."
                )

    def _read(self, proceed: Callable[..., Any], variable: keras.Variable) -> Any:
        if _is_internal.get():
            return proceed(variable)
        self.require(variable)
        value = proceed(variable)
        return plugin().as_value(value) if value is own_value(variable) else value

    def _write(self, proceed: Callable[..., Any], variable: keras.Variable, value: Any) -> Any:
        if _is_internal.get():
            return proceed(variable, value)
        self.require(variable)
        if own_value(variable) is not None:
            plugin().unshare([variable])
        with as_keras_expects():
            return proceed(variable, value)

    def require(self, variable: keras.Variable) -> None:
        if id(variable) in self.owned or is_building():
            return
        self.refuse_new_weights()
        # Optimizers and metrics may be new.
        self.owned.update(map(id, variables_of_run(self.model)))
        if id(variable) not in self.owned:
            raise ValueError(
                f"{self.label} uses the variable {variable.path!r}, which the model doesn't own. Make "
                "it, or its layer or metric, an attribute of the model, and list a metric in any "
                "`metrics` property. For random numbers, pass `seed=` a `keras.random.SeedGenerator` "
                "that is an attribute."
            )


def _read_now(convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = convert(*args, **kwargs)
    return result.value if isinstance(result, keras.Variable) else result
