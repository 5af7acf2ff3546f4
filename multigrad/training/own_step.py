"""Runs a model's own step, and refuses what could not work alike on every backend."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.hooks import with_handlers
from multigrad.base.keras_internals import (
    all_layers,
    compiled_metrics,
    in_scope,
)
from multigrad.base.mode import changed
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.tensors import cast, dtype_of
from multigrad.training.logs import Results, add_to_totals, flat_logs
from multigrad.training.ownership import Ownership
from multigrad.training.summed_losses import refuse_summed_loss
from multigrad.training.updates import UNEQUAL, Updates
from multigrad.variables.compiled_code import run_as_compiled
from multigrad.variables.models import innermost, is_built, step_on_replicas
from multigrad.variables.python_state import PythonState
from multigrad.variables.reach import Reach
from multigrad.variables.scope import unwatched
from multigrad.variables.step import Kind, Step

_REMEDY = "or compile with `run_eagerly=True`."


class OwnStep:
    """Runs the user's `train_step`, `test_step` or `predict_step`, which assigns variables freely.

    The first run may create the variables of optimizers and metrics.
    """

    def __init__(self, step: Step) -> None:
        self.model, self.kind = model, kind = step.model, step.kind
        self.method = getattr(type(model), f"{kind}_step")
        self.label = f"The `{kind}_step` of {type(model).__name__}"
        self.ownership, self.updates = Ownership(step, self.label), Updates(self.label)
        self.predecessor: PythonState | None = None  # That of a step which was outdated.
        self.has_run = False
        self.python: PythonState | None = None  # From the first run on, unless the step is eager.
        self._scheduler: str | None = None
        self._eager_run = plugin().compile(self._run, "eager")
        try:
            inspect.signature(self.method).bind(model, "data")
        except TypeError:
            raise TypeError(
                f"{self.label} takes {inspect.signature(self.method)}, but a multigrad.Model's takes "
                "(self, data) on every backend, and returns only its logs. Read and assign variables "
                "directly, with no `state`."
            ) from None

    def build(self, data: Any) -> None:
        """Builds the model's layers, if its `call` can. It changes no state."""
        model = self.model
        if is_built(model) or not has_call(model):
            return
        symbols = symbols_of(data[0] if isinstance(data, tuple) else data)
        # The data may not be meant for `call`. A layer that then stays unbuilt is named in the step.
        with plugin().setting("outside traces"), contextlib.suppress(Exception):
            in_scope(None, model, symbols, training=False)

    def __call__(self, data: Any) -> Any:
        return run_as_written(self._eager_run, data)

    def _run(self, data: Any) -> Any:
        data = _as_in_fit(data, self.model)
        if is_first := not self.has_run:
            self.build(data)
            self.ownership.take_stock()
            python = self._python_state()
            self._results = Results(self.model, python.metrics)
            self.python = None if self.model.run_eagerly else python
            if self.predecessor:
                python.succeed(self.predecessor)
                self.predecessor = None
        remedy = _REMEDY if self.python else None
        run = self.ownership.usage.scope.run, self._run_watched, data
        run_by_rules = functools.partial(run_as_compiled, self.label, remedy, *run)
        result = self.python.run(run_by_rules) if self.python else run_by_rules()
        if self.python:
            for variable in self.ownership.take_constants():
                self.python.hold_as_constant(variable)
        if is_first:
            self.ownership.refuse_new_weights()
        if is_first and self._trains_on_replicas:
            python = self._python_state()
            refuse_summed_loss(self.model, self._call_method, data, self.label)
            python.undo()
        if self._scheduler:
            self._refuse_idle_schedule()
        self.has_run = True
        return result

    def _python_state(self) -> PythonState:
        state = PythonState(self.label, Reach(self._roots()), _REMEDY)
        state.watch_layers("read by a library")
        return state

    def _roots(self) -> Iterator[tuple[str, Any]]:
        model = self.model
        yield from (("self", model), (f"{self.kind}_step", self.method))
        yield from ((each.name, each) for each in model.metrics)
        yield "metrics", compiled_metrics(model)
        yield from ((f"self.{name}", getattr(model, name, None)) for name in ("loss", "optimizer"))

    def require_compiled_optimizer(self, scheduler: str) -> None:
        """Refuses the callback named `scheduler` if the step never uses the compiled optimizer."""
        self._scheduler = scheduler
        if self.has_run:
            self._refuse_idle_schedule()

    def _refuse_idle_schedule(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        compiled, applied = self.model.optimizer, self.updates.applied
        if not applied or applied & {id(each) for each in (compiled, *innermost(compiled))}:
            return
        # The step may apply it in another branch, or pass its rate on.
        if "self.optimizer" not in (self.python or self._python_state()).attributes_read:
            raise RefusedValue.of(
                "step",
                f"`{scheduler}` sets the learning rate of the compiled optimizer, which "
                f"{self.label[0].lower()}{self.label[1:]} never uses. Give the optimizers that it "
                "applies a `keras.optimizers.schedules` object as their `learning_rate`, set that in a "
                "callback of your own, or pass one of them to `compile`.",
            )

    def _run_watched(self, data: Any) -> Any:
        with (
            step_on_replicas(self.model, data, self.label) as shard,
            changed(handlers=with_handlers(self.updates.handlers())),
        ):
            result = self._call_method(data) if self.kind == "predict" else self._logs(data)
            if shard is not None and self.kind == "train":
                self._require_equal_replicas()
        self._trains_on_replicas = shard is not None and self.kind == "train"
        return result

    def _call_method(self, data: Any) -> Any:
        return self.method(self.model, data)

    def _logs(self, data: Any) -> dict[str, Any]:
        with self._results:
            returned = flat_logs(self._call_method(data), self.label)
            plain, results = self._results.tell_apart(returned)
        logs = {name: plugin().as_tensor(value) for name, value in returned.items()}
        to_average = {name: logs[name] for name in plain} | results
        with unwatched():
            add_to_totals(self.model, to_average, data)
        return logs

    def _require_equal_replicas(self) -> None:
        """Refuses weights that differ between replicas, except batch statistics, which Keras lets differ."""
        layers = all_layers(self.model)
        norms = [each for each in layers if isinstance(each, keras.layers.BatchNormalization)]
        left = {id(weight) for norm in norms for weight in norm.non_trainable_weights}
        values = [plugin().as_tensor(each) for each in self.model.weights if id(each) not in left]
        plugin().replicas.checked_same(values, f"{self.label} assigned a value that {UNEQUAL}")


class OwnStepFunction(Step):
    """The trainer's function for an own step. When a Python value changes, it hands over to a new one."""

    def __init__(self, model: keras.Model, kind: Kind, function: Callable[..., Any]) -> None:
        super().__init__(model, kind, function, is_own=True)
        self.own = OwnStep(self)

    def __call__(self, *args: Any) -> Any:
        if python := self.own.python:
            if python.changed_from_outside():
                return self._hand_over(*args)
            python.calls += 1
        return self.run(*args)

    def run(self, *args: Any) -> Any:
        return super().__call__(*args)

    def _hand_over(self, *args: Any) -> Any:
        successor = getattr(self.model, f"make_{self.kind}_function")(force=True)
        successor._roll_back = self._roll_back
        successor.own._scheduler = self.own._scheduler
        successor.own.predecessor = self.own.python
        return OwnStepFunction.__call__(successor, *args)


def symbols_of(data: Any) -> Any:
    return nests.map_leaves(lambda x: keras.KerasTensor(x.shape, ops.dtype(x)), data)


def has_call(model: keras.Model) -> bool:
    return type(model).call is not keras.Model.call


def _as_in_fit(data: Any, model: keras.Model) -> Any:
    """Brings a batch into the form that `fit` gives it.

    The `_on_batch` methods pad their data with `None`, and may leave it float64 or in NumPy. A torch
    `DataLoader` leaves it on the CPU.
    """
    data = tuple(data) if isinstance(data, list) else data  # As torch's loader packs it.
    if isinstance(data, tuple) and (len(data) == 1 or (len(data) == 3 and data[2] is None)):
        data = keras.utils.pack_x_y_sample_weight(*data)
    if any(isinstance(x, np.ndarray) for x in nests.flatten(data)[0]):
        data = nests.map_leaves(lambda x: x if x is None else ops.convert_to_tensor(x), data)
    leaves, structure = nests.flatten(data)
    if (moved := plugin().on_device(leaves)) is not leaves:
        data = nests.unflatten(structure, moved)

    def is_wide(x: Any) -> bool:
        return bool(ops.is_tensor(x)) and dtype_of(x) == "float64"

    if not any(map(is_wide, nests.flatten(data)[0])):
        return data
    if any(layer.compute_dtype == "float64" for layer in all_layers(model)):
        return data
    return nests.map_leaves(lambda x: cast(x, keras.config.floatx()) if is_wide(x) else x, data)
