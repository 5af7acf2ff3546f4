"""Keeps a model whole through a failed step."""

import sys
from typing import Any

import keras
from multigrad.base.arguments import is_count
from multigrad.base.keras_internals import LOOPS, Loop, running_loops
from multigrad.engine.host_calls import original_error
from multigrad.engine.plugin import plugin


class RollBackOnError(keras.callbacks.Callback):
    """If a step fails, restores the last snapshot and raises the host op's own exception.

    The snapshot holds the weights, the layers' state, the optimizer and the metrics. Any other
    exception in a step, and Ctrl-C, restore it too.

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
        self._snapshot: list[tuple[keras.Variable, Any]] = []
        self._steps = 0

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._target = model  # Unlike `self.model`, this does not fetch JAX's state at each use.

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        if model.built and model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)  # Or the first snapshot would miss it.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._steps = 0

    def on_test_begin(self, logs: Any = None) -> None:
        self._steps = 0

    def on_predict_begin(self, logs: Any = None) -> None:
        self._steps = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._guard("train_function")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._guard("test_function")

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._guard("predict_function")

    def _guard(self, name: str) -> None:
        """Callbacks are not told of exceptions, so this wraps the model's next step, once."""
        if self._steps % self.every == 0:
            self._take_snapshot()
        self._steps += 1
        model = self._target
        step, this_run = getattr(model, name), _innermost_run()

        def guarded(*args: Any) -> Any:
            setattr(model, name, step)
            if _innermost_run() != this_run:  # Left behind by a run that another error ended.
                return step(*args)
            before = sys.exception()
            try:
                return plugin().wait(step(*args))
            except BaseException as error:
                if plugin().is_end_of_data(error):
                    raise
                self._restore()
                if (original := original_error(error, before)) is error:
                    raise
            raise original

        setattr(model, name, guarded)

    def _take_snapshot(self) -> None:
        model = self.model
        optimizer = getattr(model, "optimizer", None)
        variables = [
            *model.variables,
            *model.metrics_variables,
            *getattr(optimizer, "variables", []),
        ]
        self._snapshot = [(variable, plugin().read(variable)) for variable in variables]

    def _restore(self) -> None:
        _ = self.model  # Makes JAX hand back its state now, and not later over the snapshot.
        for variable, value in self._snapshot:
            variable.assign(value)


def _innermost_run() -> Loop | None:
    return next(
        running_loops((*LOOPS, "train_on_batch", "test_on_batch", "predict_on_batch")), None
    )
