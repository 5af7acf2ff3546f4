"""The part of the plugin contract that concerns several devices."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
from multigrad.engine.rule import Tensor


class Replicas:
    """The copies of a step that an engine runs side by side, each on its own rows of the batch.

    These defaults suit one device, and an engine that shows a step the whole batch however it is
    laid out.
    """

    def devices(self) -> list[str]:
        """The names of the devices that the engine can use."""
        return ["cpu"]

    def position(self) -> tuple[int, int]:
        """The index of the replica that is running this code, and how many there are."""
        return 0, 1

    def splits_batch(self) -> bool:
        """Whether the running code has only some rows, even if it can't reach the other replicas."""
        return self.position()[1] > 1

    def sum(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Adds each tensor over the replicas, differentiably. All of them must call this."""
        return list(tensors)

    def require_same(self, tensors: Sequence[Tensor], message: str) -> None:
        """Raises `message` if replicas that keep their own variables have different values."""

    def update(self, apply: Callable[..., None], gradients: Sequence[Any], loss: Any) -> None:
        """Calls `apply(gradients, loss)` with those of the whole batch, given this replica's."""
        apply(gradients, loss)

    def checked_same(self, tensors: Sequence[Tensor], message: str) -> list[Tensor]:
        """Returns `tensors`, which fail with `message` unless every replica has the same values."""
        self.require_same(tensors, message)
        return list(tensors)

    def of_model(self, model: keras.Model) -> contextlib.AbstractContextManager[int]:
        """A block that works with the model's replicas, as its `fit` would, and yields their number."""
        return contextlib.nullcontext(1)

    def start_equal(self, model: keras.Model) -> None:
        """Gives every replica of a built model the first one's weights."""

    def spread(self, function: Callable[[Any], Any], rows: Any) -> Any:
        """Calls `function` on each replica's part of the nest `rows`. All return the same."""
        return function(rows)

    def alone(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which the engine and Keras act as on one device."""
        return contextlib.nullcontext()
