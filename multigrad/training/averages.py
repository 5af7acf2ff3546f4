"""At the end of `fit`, gives the weights the averages of the optimizers that trained them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
from multigrad.base.keras_internals import weights_of, with_attribute
from multigrad.variables.models import stepping_optimizers


@contextlib.contextmanager
def finalizing_averages(model: keras.Model) -> Iterator[None]:
    """A block for `fit`, in which Keras finalizes all optimizers in place of the compiled one."""
    counts = {id(each): _step_count(each) for each in stepping_optimizers(model) if each.use_ema}
    handled = sys.exception()

    def finalize(_: Any = None) -> None:
        if sys.exception() is not handled:  # Only JAX's trainer finalizes after a failure.
            return
        for optimizer in stepping_optimizers(model):
            # The averages of one that has sat idle are older than the weights.
            is_idle = optimizer.use_ema and _step_count(optimizer) == counts.get(id(optimizer), 0)
            if optimizer.built and not is_idle:
                type(optimizer).finalize_variable_values(optimizer, weights_of(optimizer))

    if (compiled := getattr(model, "optimizer", None)) is None:
        yield
        finalize()
    else:
        with with_attribute(compiled, "finalize_variable_values", finalize):
            yield


def _step_count(optimizer: keras.optimizers.Optimizer) -> int:
    return int(keras.ops.convert_to_numpy(optimizer.iterations))
