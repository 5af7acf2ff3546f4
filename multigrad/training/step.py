"""Runs a model's own step, and refuses what could not work alike on every backend."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import all_layers, outside_scopes
from multigrad.engine.host_calls import raising_original_errors
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import Shard, can_gather_rows, step_on
from multigrad.engine.tensors import cast, dtype_of, is_tensor
from multigrad.training.ownership import Ownership
from multigrad.training.updates import UNEQUAL, Updates
from multigrad.variables.failed_steps import guarded
from multigrad.variables.models import is_built, variables_of_run

_TRACED_BRANCH = re.compile(
    "TracerBoolConversionError|boolean conversion of traced|as a Python `bool`"
)


class Step:
    """Implements `OwnStep`."""

    def __init__(self, model: keras.Model, kind: str) -> None:
        self.model, self.kind = model, kind
        self.method = getattr(type(model), f"{kind}_step")
        self.label = f"The `{kind}_step` of {type(model).__name__}"
        self.ownership = Ownership(model, self.label)
        self.updates = Updates(self.ownership)
        self.has_run = False
        try:
            inspect.signature(self.method).bind(model, "data")
        except TypeError:
            raise TypeError(
                f"{self.label} takes {inspect.signature(self.method)}, but a multigrad.Model's takes "
                "(self, data) on every backend, and returns only its logs. Read and assign variables "
                "directly, with no `state`."
            ) from None

    def variables(self) -> list[keras.Variable]:
        return variables_of_run(self.model)

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        protected = guarded(self.model, self.kind, function)

        def run(*args: Any) -> Any:
            try:
                result = protected(*args)
            except BaseException:
                self.updates.reset_new_optimizers()
                raise
            self.updates.new_state.clear()
            return result

        return run

    def build(self, data: Any) -> None:
        model = self.model
        if is_built(model) or not has_call(model):
            return
        x = data[0] if isinstance(data, tuple) else data
        symbols = nests.map_leaves(lambda t: keras.KerasTensor(t.shape, ops.dtype(t)), x)
        # The data may not be meant for `call`. A layer that then stays unbuilt is named in the step.
        with outside_scopes(), plugin().outside_traces(), contextlib.suppress(Exception):
            model(symbols, training=False)

    def __call__(self, data: Any) -> Any:
        engine = plugin()
        # A compiler that rewrites Python could not differentiate twice, nor follow the scopes.
        return engine.run_uncompiled(engine.compile(self._run, eager=True), data)

    def _run(self, data: Any) -> Any:
        data = _as_in_fit(data, self.model)
        if is_first := not self.has_run:
            self.build(data)
            self.ownership.take_stock()
            attributes = _plain_attributes(self.model)
        with contextlib.ExitStack() as blocks:
            blocks.enter_context(self.ownership.watched())
            shard = self._join_replicas(data, blocks)
            blocks.enter_context(raising_original_errors())
            blocks.enter_context(self.updates.watched())
            try:
                result = self.method(self.model, data)
            except Exception as error:
                if _TRACED_BRANCH.search(f"{type(error).__name__} {error}"):
                    raise TypeError(
                        f"{self.label} branches in Python on a tensor, which has no value yet when the "
                        "step is compiled. Use `keras.ops.cond` or `keras.ops.where`, or compile with "
                        "`run_eagerly=True`."
                    ) from error
                raise
            if self.kind != "predict":
                result = self._checked_logs(result)
            if shard is not None and self.kind == "train":
                self._require_equal_replicas()
        if is_first:
            self.ownership.refuse_new_weights()
            self._warn_of_python_state(attributes)
        self.has_run = True
        return result

    def _warn_of_python_state(self, before: dict[str, Any]) -> None:
        changed = [
            name for name, now in _plain_attributes(self.model).items() if before.get(name) != now
        ]
        if changed and not self.model.run_eagerly:
            warnings.warn(
                f"{self.label} changes `self.{changed[0]}`, but on JAX and TensorFlow its Python code runs "
                "only while it is compiled. Keep that value in a `keras.Variable`, and branch on it "
                "with `keras.ops.cond`.",
                stacklevel=2,
            )

    def _join_replicas(self, data: Any, blocks: contextlib.ExitStack) -> Shard | None:
        replicas = plugin().replicas
        if replicas.position()[1] == 1:  # torch's processes work together only when told to.
            blocks.enter_context(replicas.of_model(self.model))
        if not can_gather_rows():
            return None
        shard = Shard(nests.flatten(data)[0][0], self.label)
        blocks.enter_context(step_on(shard))
        blocks.enter_context(replicas.in_own_step())
        return shard

    def _checked_logs(self, logs: Any) -> dict[str, Tensor]:
        if not isinstance(logs, Mapping) or not all(map(is_tensor, logs.values())):
            raise TypeError(
                f"{self.label} returned {nests.outline_of(logs):.200}. Return its logs as a dict of "
                'tensors, such as `{"loss": loss}`.'
            )
        return {name: plugin().as_tensor(value) for name, value in logs.items()}

    def _require_equal_replicas(self) -> None:
        """Batch normalization is left to Keras, which lets each replica keep its own statistics."""
        layers = all_layers(self.model)
        norms = [each for each in layers if isinstance(each, keras.layers.BatchNormalization)]
        left = {id(weight) for norm in norms for weight in norm.non_trainable_weights}
        values = [plugin().as_tensor(each) for each in self.model.weights if id(each) not in left]
        plugin().replicas.checked_same(values, f"{self.label} assigned a value that {UNEQUAL}")


def has_call(model: keras.Model) -> bool:
    return type(model).call is not keras.Model.call


def _as_in_fit(data: Any, model: keras.Model) -> Any:
    """The `_on_batch` methods pad their data with `None`, and may leave it float64 or in NumPy."""
    if isinstance(data, tuple) and (len(data) == 1 or (len(data) == 3 and data[2] is None)):
        data = keras.utils.pack_x_y_sample_weight(*data)
    if any(isinstance(x, np.ndarray) for x in nests.flatten(data)[0]):
        data = nests.map_leaves(lambda x: x if x is None else ops.convert_to_tensor(x), data)

    def is_wide(x: Any) -> bool:
        return bool(ops.is_tensor(x)) and dtype_of(x) == "float64"

    if not any(map(is_wide, nests.flatten(data)[0])):
        return data
    if any(layer.compute_dtype == "float64" for layer in all_layers(model)):
        return data
    return nests.map_leaves(lambda x: cast(x, keras.config.floatx()) if is_wide(x) else x, data)


def _plain_attributes(model: keras.Model) -> dict[str, Any]:
    own = {name: value for name, value in vars(model).items() if name[0] != "_" and name != "built"}
    return {name: value for name, value in own.items() if isinstance(value, int | float | str)}
