"""Callbacks for `fit`, `evaluate` and `predict`."""

from typing import Any, Literal

import keras
from multigrad.base.arguments import is_count
from multigrad.layers.resets import reset_states, restore_states, take_states
from multigrad.variables.models import build_optimizer, variables_of_run
from multigrad.variables.snapshot import Snapshot
from multigrad.variables.step import Kind, Step

__all__ = ["ResetStates", "RollBackOnError"]


class ResetStates(keras.callbacks.Callback):
    """Calls `reset_states` at the start of each epoch, and optionally within it.

    Under this callback, validation, `evaluate` and `predict` start from reset states too, and afterwards
    put the earlier states back.

    Args:
        every: "epoch", or a number of batches, counted from the start of the epoch. The number must be a
            multiple of `steps_per_execution`.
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


class RollBackOnError(keras.callbacks.Callback):
    """Restores the last snapshot of the model if a step fails for any reason, or Ctrl-C stops it.

    The snapshot holds the weights, the layers' state, the optimizer and the metrics. The callback covers
    only the call of `fit`, `evaluate` or `predict` that it is passed to.

    When a host op fails, a model keeps its last good step without this callback, in the `_on_batch`
    methods too. With `steps_per_execution`, that is its last whole execution. There are exceptions:

    - An op that is declared only after `fit` has begun, as in a layer's `build`.
    - A model that makes its own step functions, without calling Keras's.
    - On TensorFlow, weights that the failing step created, which have no earlier value.
    - On TensorFlow, the step in which an eager model first reaches a host op, unless that is its first
      step. The error then says that the layers' state may have advanced.

    Args:
        every: The number of steps between snapshots. One is also taken at the start, and after
            each epoch's training.
    """

    def __init__(self, every: int = 1) -> None:
        super().__init__()
        if not is_count(every):
            raise ValueError(
                f"RollBackOnError's `every` must be a positive integer, not {every!r}."
            )
        self.every = every
        self._snapshot = Snapshot()
        self._steps = 0

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._target = model  # Unlike `self.model`, this does not fetch JAX's state at each use.

    def on_train_begin(self, logs: Any = None) -> None:
        build_optimizer(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._steps = 0

    def on_test_begin(self, logs: Any = None) -> None:
        self._steps = 0

    def on_predict_begin(self, logs: Any = None) -> None:
        self._steps = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._guard("train")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._guard("test")

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._guard("predict")

    def _guard(self, kind: Kind) -> None:
        """Takes a snapshot if one is due, and hands it to the step, as no callback hears of an exception."""
        # `fit_full_batch` takes no such steps.
        if getattr(self._target, f"{kind}_function") is None:
            return
        if self._steps % self.every == 0 or self._has_new_variables():
            self._snapshot = Snapshot(variables_of_run(self.model))
        self._steps += 1
        Step.of(self._target, kind).roll_back_to(self._snapshot)

    def _has_new_variables(self) -> bool:
        """Whether the first step built an optimizer, whose new state the last snapshot lacks."""
        held = self._snapshot.variables
        return self._steps == 1 and len(variables_of_run(self._target)) != len(held)
