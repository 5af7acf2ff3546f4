"""Makes Keras's callbacks work with an own step, which may apply any optimizers to any weights.

They were written for one compiled optimizer that holds all the weights.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import keras
from keras.callbacks import Callback
from multigrad.base.errors import RefusedValue
from multigrad.base.hooks import AVERAGE_SWAPS, BACKUPS, RATE_SCHEDULES, SUMMARIES
from multigrad.base.keras_internals import weights_of, with_attribute
from multigrad.training.averages import current_optimizers
from multigrad.training.own_step import OwnStepFunction
from multigrad.variables.models import has_own_step, stepping_optimizers

Handler = Callable[..., Any]


@functools.cache
def adapt_stock_callbacks(model_class: type) -> None:
    """Installs the handlers, once. They act on models of this class that have their own `train_step`."""
    handlers = {
        BACKUPS: _restore,
        AVERAGE_SWAPS: _swap_averages,
        RATE_SCHEDULES: _schedule,
        SUMMARIES: _summarize,
    }
    for hook, handler in handlers.items():
        hook.always(_with_own_step(model_class, handler))


def _with_own_step(model_class: type, handler: Handler) -> Handler:
    def choose(proceed: Handler, callback: Callback, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(proceed, callback, *args, **kwargs)
        model = callback.model  # This also fetches a stateless trainer's state.
        is_ours = isinstance(model, model_class) and has_own_step(model)
        return handler(run, callback, model) if is_ours else run()

    return choose


def _restore(run: Handler, _: Callback, model: keras.Model) -> None:
    """Keeps `BackupAndRestore` from building the optimizer on all weights. The file names the right ones."""
    with with_attribute(model.optimizer, "build", lambda _: None):
        return run()


def _swap_averages(run: Handler, callback: Callback, model: keras.Model) -> None:
    if not any(each.use_ema for each in stepping_optimizers(model)):
        return run()  # Keras says what is missing.
    used = [each for each in current_optimizers(model) if each.use_ema]
    held = [id(weight) for each in used for weight in weights_of(each)]
    if len(held) != len(set(held)):
        raise RefusedValue.of(
            "step",
            "`SwapEMAWeights` can't choose between two averages of one weight. Give "
            "`use_ema=True` to only one of the optimizers that share it.",
        )
    for optimizer in used:
        # Keras 3.13 pairs the averages with the model's weights, so the model has only these.
        part = SimpleNamespace(optimizer=optimizer, trainable_variables=weights_of(optimizer))
        with with_attribute(callback, "_model", part):
            run()
    return None


def _schedule(run: Handler, callback: Callback, model: keras.Model) -> None:
    if isinstance(function := model.train_function, OwnStepFunction):
        function.own.require_compiled_optimizer(type(callback).__name__)
    run()


def _summarize(run: Handler, _: Callback, model: keras.Model) -> None:
    """Shows TensorBoard a held optimizer if the compiled one is idle, for its rate and its step count."""
    used = [each for each in stepping_optimizers(model) if each.built]
    is_idle = model.optimizer is None or not model.optimizer.built
    with with_attribute(model, "optimizer", used[0] if used and is_idle else model.optimizer):
        run()
