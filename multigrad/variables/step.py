"""The step: one wrapper around a trainer's step function, which keeps the model whole if it fails.

A failed step leaves the weights or the layers' state half updated, and a stateless trainer loses them.
Nothing shows whether a model calls the host until it does, which is too late for a snapshot. So once a
program has host code, each new step function is wrapped, and its first step is prepared for. If no step
calls the host, the wrapper does nothing to the model, its errors or its results.

A `multigrad.Model`, and a model that has called the host, recover in every step function. A model with ops
but no host code needs no wrapper: `Mode.run` refills a stateless trainer's variables after an error. Host
calls run on an engine's own threads, so they find the step, as a `Caller`, in `engine/host_calls.py`.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import math
import sys
import typing
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal

import keras
from multigrad.base.frames import TRAINER_METHODS, Loop, running_loops
from multigrad.base.hooks import STEP_FUNCTIONS
from multigrad.base.keras_internals import with_attribute
from multigrad.base.stateless_trainer import IS_STATELESS, put_back, values_in
from multigrad.engine.host_calls import original_error, waiting_as
from multigrad.engine.plugin import plugin
from multigrad.engine.stash import StashOwner
from multigrad.engine.tensors import to_numpy
from multigrad.variables.models import build_optimizer, stepping_optimizers, variables_of_run
from multigrad.variables.snapshot import Snapshot

Kind = Literal["train", "test", "predict"]
# By `id`, since a model that defines `==` has no hash.
_kept_whole: weakref.WeakValueDictionary[int, keras.Model] = weakref.WeakValueDictionary()
_without_host_calls: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
_MOST_SPARE_VALUES = 2**24  # A larger snapshot is not kept between steps.
_NO_SNAPSHOT = (
    "This model had not called the host before, so this one step had no snapshot. Its "
    "layers' state may have advanced. `multigrad.callbacks.RollBackOnError` covers that."
)


class Step(StashOwner):
    """Stands in for the model's `train_function`, `test_function` or `predict_function`.

    Args:
        is_own: Whether the function runs a step that the user wrote for a `multigrad.Model`.

    Attributes:
        is_new: Whether no step has succeeded yet.
        has_state: Whether any variable may change before the optimizer is applied.
        new_variables: The first values of those that this step made or found, which no snapshot has.
        updates: For host code that draws, how many updates the optimizers had made before this step.
        draws: By its own keys, counts of that code's draws since then.
        others: The variables from outside the model that an own step assigns.
    """

    def __init__(
        self, model: keras.Model, kind: Kind, function: Callable[..., Any], is_own: bool = False
    ) -> None:
        super().__init__()
        self.model, self.kind, self.is_own = model, kind, is_own
        self.is_new, self.has_state = True, False
        self.new_variables = Snapshot()
        self.updates = 0
        self.draws: dict[Hashable, Iterator[int]] = collections.defaultdict(itertools.count)
        self.others: list[keras.Variable] = []
        self._variables: list[keras.Variable] = []
        self._kept: set[int] = set()  # Their `id`s.
        self._spare: list[Snapshot] = []  # Of earlier steps, for their memory.
        self._is_small = False
        self._roll_back: tuple[Snapshot, Loop | None] | None = None
        self.use(function)

    @classmethod
    def of(cls, model: keras.Model, kind: Kind) -> "Step":
        """Returns the `Step` around the model's present function, and wraps that function if need be."""
        if not isinstance(step := getattr(model, f"{kind}_function"), Step):
            wrap_new_steps()  # A traceback may keep this one alive past the next `compile`.
            step = cls(model, kind, step)
            step.is_new = False
            step._take_stock()
            setattr(model, f"{kind}_function", step)
        return step

    def use(self, function: Callable[..., Any]) -> None:
        """Makes this the function to run."""
        self.function = function
        self._protected = plugin().protect_step(self.model, function, self)

    def has_in_snapshots(self, variable: keras.Variable) -> bool:
        return id(variable) in self._kept

    def roll_back_to(self, snapshot: Snapshot) -> None:
        """Restores the snapshot if the next step of this run fails, for any reason."""
        self._roll_back = snapshot, _innermost_run()

    def __call__(self, *args: Any) -> Any:
        roll_back, self._roll_back = self._roll_back, None
        if roll_back and roll_back[1] != _innermost_run():  # Another error has ended that run.
            roll_back = None
        if self.is_new:
            if self.kind == "train" and not self.is_own:
                build_optimizer(self.model)
            self._take_stock()
        if self.kind == "train" and (self.is_new or self.draws):
            self._count_updates(args)
        is_protected = self.is_new or self.calls_host or roll_back is not None
        snapshot, own = roll_back[0] if roll_back else None, None
        if is_protected and snapshot is None and not IS_STATELESS:  # There, the state is one.
            snapshot = own = self._new_snapshot()
        handled = sys.exception()
        try:
            result = waiting_as(self, self._protected if is_protected else self.function, *args)
        except BaseException as error:
            is_ours = self.calls_host or id(self.model) in _kept_whole or roll_back is not None
            if not is_ours or isinstance(error, plugin().end_of_data):
                raise
            self._recover(snapshot, args)
            original = original_error(error, handled)
            if self.calls_host and not is_protected:
                original.add_note(_NO_SNAPSHOT)
            if original is error:
                raise
            raise original from original.__cause__
        finally:
            self.empty_stashes()
        if own is not None and self.calls_host and self._is_small:
            self._spare.append(own)
        self._finish()
        return result

    def _new_snapshot(self) -> Snapshot:
        """Takes a snapshot, into a spare one if possible. Page faults would slow a small step."""
        try:
            return self._spare.pop().renewed()
        except IndexError:
            return Snapshot(self._variables)

    def _take_stock(self) -> None:
        model = self.model
        # Only an own step can reach an optimizer outside training.
        has_optimizers = self.kind == "train" or self.is_own
        self._variables = (
            [*variables_of_run(model), *self.others]
            if has_optimizers
            else [*model.variables, *model.metrics_variables]
        )
        self._kept = set(map(id, self._variables))
        self.has_state = self.is_own or bool(model.non_trainable_variables)
        self._spare.clear()
        self._is_small = sum(math.prod(x.shape) for x in self._variables) <= _MOST_SPARE_VALUES
        self.trained = set(map(id, model.trainable_variables)) if self.kind == "train" else ()

    def _count_updates(self, args: tuple[Any, ...]) -> None:
        parts = stepping_optimizers(self.model)
        counts = [part.variables[0] for part in parts]  # Unlike `iterations`, it counts each batch.
        counts = values_in(self.model, args[0], counts) if IS_STATELESS else counts
        self.updates = sum(int(to_numpy(count)) for count in counts)
        if self.updates:  # A step that uses no optimizer just goes on counting its draws.
            self.draws.update({key: itertools.count() for key in self.draws})

    def _recover(self, snapshot: Snapshot | None, args: tuple[Any, ...]) -> None:
        if IS_STATELESS:
            put_back(self.model, args[0])
        self.new_variables.restore()
        self.new_variables = Snapshot()
        if snapshot is not None:
            snapshot.restore()

    def _finish(self) -> None:
        if self.new_variables.variables or self.is_new:  # A first step may have made variables.
            self.is_new, self.new_variables = False, Snapshot()
            self._take_stock()
        if self.calls_host:
            keep_whole(self.model)
        # A compiled function has methods of its own, and can't begin to call the host unseen.
        elif not (self.is_own or inspect.isfunction(self.function)):
            _without_host_calls.add(self.function)
            attribute = f"{self.kind}_function"
            if getattr(self.model, attribute) is self:
                setattr(self.model, attribute, self.function)

    def __getattr__(self, name: str) -> Any:
        """Shows the function's own attributes, such as TensorFlow's `get_concrete_function`."""
        if name.startswith("_") or "function" not in vars(self):
            raise AttributeError(name)
        return getattr(self.function, name)


def keep_whole(model: keras.Model) -> None:
    """Makes each of the model's steps recover from any error, even one that precedes a host call."""
    _kept_whole[id(model)] = model


@functools.cache
def wrap_new_steps() -> None:
    """From now on, wraps each new step function of any model."""
    for kind in typing.get_args(Kind):
        STEP_FUNCTIONS[kind].always(functools.partial(_make_and_wrap, kind))


def _make_and_wrap(
    kind: Kind, make: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any
) -> Any:
    attribute, name = f"{kind}_function", f"{kind}_step"
    # JAX would reuse the traces of an equal method, for as long as an old step function is alive.
    method = functools.partial(getattr(model, name))
    will_make = IS_STATELESS and (getattr(model, attribute) is None or args or kwargs)
    with with_attribute(model, name, method) if will_make else contextlib.nullcontext():
        result = make(model, *args, **kwargs)
    function = getattr(model, attribute)
    if not isinstance(function, Step) and function not in _without_host_calls:
        setattr(model, attribute, Step(model, kind, function))
    return result


def _innermost_run() -> Loop | None:
    return next(running_loops(TRAINER_METHODS), None)
