"""Sees variables being used, where a scope would be in the way.

A scope holds writes back and forbids some new variables. That would break a black box that runs a
Keras model of its own, or a differentiated function that writes state in a loop.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
from multigrad.base.interception import Interception

READS = Interception((keras.Variable, "value"))
WRITES = Interception((keras.Variable, "assign"))

# The `id`s of the weights of each running step. Host functions read it from other threads.
_in_training: list[Collection[int]] = []


@contextlib.contextmanager
def being_trained(ids: Collection[int]) -> Iterator[None]:
    _in_training.append(ids)
    try:
        yield
    finally:
        _in_training.remove(ids)


def refusing_trained_weights(label: str) -> contextlib.AbstractContextManager[None]:
    """A block in which this thread may not read a weight that is being trained."""
    trained = list(_in_training)  # As it is now: the block may train a model of its own.

    def read(proceed: Callable[..., Any], variable: keras.Variable) -> Any:
        if any(id(variable) in ids for ids in trained):
            raise ValueError(
                f"{label} reads the weight {variable.path!r}, which is being trained, so its "
                "gradient would be lost. Pass it in as an input."
            )
        return proceed(variable)

    return READS.by(read) if any(trained) else contextlib.nullcontext()
