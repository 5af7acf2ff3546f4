"""Keeps a model whole through a failed step."""

from typing import Any

import keras
from multigrad.base.arguments import is_count
from multigrad.base.keras_internals import LOOPS, Loop, running_loops
from multigrad.engine.host_calls import raising_original_errors
from multigrad.engine.plugin import plugin
from multigrad.variables.models import build_optimizer, variables_of_run


class RollBackOnError(keras.callbacks.Callback):
    """If a step fails for any reason, or Ctrl-C stops it, restores the last snapshot.

    The snapshot holds the weights, the layers' state, the optimizer and the metrics. A model with
    a host op keeps its last good step without this callback.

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
        build_optimizer(self.model)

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
        # A step may have built an optimizer, whose new state the last snapshot lacks.
        if self._steps % self.every == 0 or self._has_new_variables():
            self._take_snapshot()
        self._steps += 1
        model = self._target
        step, this_run = getattr(model, name), _innermost_run()

        def guarded(*args: Any) -> Any:
            setattr(model, name, step)
            if _innermost_run() != this_run:  # Left behind by a run that another error ended.
                return step(*args)
            with raising_original_errors():
                try:
                    return plugin().wait(step(*args))
                except BaseException as error:
                    if not plugin().is_end_of_data(error):
                        self._restore()
                    raise

        setattr(model, name, guarded)

    def _has_new_variables(self) -> bool:
        return self._steps == 1 and len(variables_of_run(self._target)) != len(self._snapshot)

    def _take_snapshot(self) -> None:
        variables = variables_of_run(self.model)
        self._snapshot = [(variable, plugin().read(variable)) for variable in variables]

    def _restore(self) -> None:
        _ = self.model  # Makes JAX hand back its state now, and not later over the snapshot.
        for variable, value in self._snapshot:
            variable.assign(value)


def _innermost_run() -> Loop | None:
    return next(
        running_loops((*LOOPS, "train_on_batch", "test_on_batch", "predict_on_batch")), None
    )
