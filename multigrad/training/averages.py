"""At the end of `fit`, gives the weights the averages of the optimizers that trained them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
from multigrad.base.keras_internals import Untracked, weights_of, with_attribute
from multigrad.variables.models import compiled_optimizer, stepping_optimizers

_FIRST_COUNTS = "_multigrad_step_counts"


@contextlib.contextmanager
def finalizing_averages(model: keras.Model) -> Iterator[None]:
    """A block for `fit`, in which Keras finalizes all optimizers in place of the compiled one."""
    counts = {id(each): _step_count(each) for each in stepping_optimizers(model) if each.use_ema}
    handled = sys.exception()

    def finalize(_: Any) -> None:
        if sys.exception() is handled:  # Only JAX's trainer finalizes after a failure.
            for optimizer in current_optimizers(model):
                type(optimizer).finalize_variable_values(optimizer, weights_of(optimizer))

    with (
        with_attribute(compiled_optimizer(model), "finalize_variable_values", finalize),
        with_attribute(model, _FIRST_COUNTS, Untracked(counts)),
    ):
        yield


def current_optimizers(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    """The built optimizers, except those that were idle in this `fit`, whose averages are out of date."""
    counts = vars(model).get(_FIRST_COUNTS, Untracked({})).value
    built = (each for each in stepping_optimizers(model) if each.built)
    return [x for x in built if id(x) not in counts or _step_count(x) != counts[id(x)]]


def _step_count(optimizer: keras.optimizers.Optimizer) -> int:
    return int(keras.ops.convert_to_numpy(optimizer.iterations))
