"""Resets state on a schedule."""

from typing import Any, Literal

import keras
from multigrad.base.arguments import is_count
from multigrad.layers.resets import Snapshot, reset_states, restore_states, take_states


class ResetStates(keras.callbacks.Callback):
    """Resets all states at the start of each epoch, and optionally within it.

    Validation, `evaluate` and `predict` start from reset states too, and put back what they found.

    Args:
        every: "epoch", or a number of batches, counted from the start of the epoch.
    """

    def __init__(self, every: Literal["epoch"] | int = "epoch") -> None:
        super().__init__()
        if every != "epoch" and not is_count(every):
            raise ValueError(
                f"ResetStates's `every` must be 'epoch' or a positive number of batches, not {every!r}."
            )
        self.every = every if every == "epoch" else int(every)
        self._aside: list[Snapshot] = []

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        together = getattr(model, "steps_per_execution", 1)
        if isinstance(self.every, int) and self.every % together:
            raise ValueError(
                f"ResetStates can't act inside an execution: `every={self.every}` must be a multiple "
                f"of `steps_per_execution={together}`."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        reset_states(self.model)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if isinstance(self.every, int) and batch and batch % self.every == 0:
            reset_states(self.model)

    def on_test_begin(self, logs: Any = None) -> None:
        self._aside.append(take_states(self.model))
        reset_states(self.model)

    def on_test_end(self, logs: Any = None) -> None:
        restore_states(self.model, self._aside.pop())

    on_test_batch_begin = on_predict_batch_begin = on_train_batch_begin
    on_predict_begin, on_predict_end = on_test_begin, on_test_end
