"""JAX carries only a model's own variables through a step, so no backend allows any other."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
from multigrad.base.flags import setting
from multigrad.base.keras_internals import is_building
from multigrad.variables.models import variables_of_run
from multigrad.variables.watch import READS, WRITES


@contextlib.contextmanager
def only_own_variables(model: keras.Model, label: str) -> Iterator[None]:
    weights = set(map(id, model.variables))
    owned = set(map(id, variables_of_run(model)))

    def refuse_new_weights() -> None:
        for variable in model.variables:
            if id(variable) not in weights:
                raise ValueError(
                    f"{label} created the weight {variable.path!r}. Build each layer before `fit`, with "
                    "a `keras.Input`, its `build`, or a call."
                )

    def on_use(proceed: Callable[..., Any], variable: keras.Variable, *value: Any) -> Any:
        if id(variable) not in owned and not is_building() and not _is_exempt.get():
            refuse_new_weights()
            owned.update(map(id, variables_of_run(model)))  # Optimizers and metrics may be new.
            if id(variable) not in owned:
                raise ValueError(
                    f"{label} uses the variable {variable.path!r}, which the model doesn't own. Make it, "
                    "or its layer or metric, an attribute of the model. For random numbers, pass "
                    "`seed=` a `keras.random.SeedGenerator` that is one."
                )
        return proceed(variable, *value)

    with READS.by(on_use), WRITES.by(on_use):
        yield
    refuse_new_weights()


_is_exempt = contextvars.ContextVar("is_exempt", default=False)


def any_variables() -> contextlib.AbstractContextManager[None]:
    """A block for multigrad's own building, within a step."""
    return setting(_is_exempt, True)
