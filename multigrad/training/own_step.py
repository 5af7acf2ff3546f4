"""Runs a model's own step, and refuses what could not work alike on every backend."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedType
from multigrad.base.hooks import with_handlers
from multigrad.base.keras_internals import all_layers, in_scope
from multigrad.base.mode import changed
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import Shard, can_gather_rows
from multigrad.engine.tensors import cast, dtype_of, is_tensor
from multigrad.training.ownership import Ownership
from multigrad.training.updates import UNEQUAL, Updates
from multigrad.variables.models import is_built
from multigrad.variables.step import Step

_TRACED_BRANCH = re.compile(
    "TracerBoolConversionError|boolean conversion of traced|as a Python `bool`"
)


class OwnStep:
    """A model's `train_step`, `test_step` or `predict_step`, written to assign variables freely.

    Its first run may create the variables of optimizers and metrics.
    """

    def __init__(self, step: Step) -> None:
        self.model, self.kind = model, kind = step.model, step.kind
        self.method = getattr(type(model), f"{kind}_step")
        self.label = f"The `{kind}_step` of {type(model).__name__}"
        self.ownership = Ownership(model, self.label)
        self.updates = Updates(step, self.ownership)
        self.has_run = False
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
        x = data[0] if isinstance(data, tuple) else data
        symbols = nests.map_leaves(lambda t: keras.KerasTensor(t.shape, ops.dtype(t)), x)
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
            attributes = _plain_attributes(self.model)
        result = self.ownership.scope.run(self._run_watched, data)
        if is_first:
            self.ownership.refuse_new_weights()
            self._warn_of_python_state(attributes)
        self.has_run = True
        return result

    def _run_watched(self, data: Any) -> Any:
        engine = plugin()
        # torch's processes work together only when told to.
        is_alone = engine.replicas.position()[1] == 1
        with engine.replicas.of_model(self.model) if is_alone else contextlib.nullcontext():
            shard = Shard(nests.flatten(data)[0][0], self.label) if can_gather_rows() else None
            with (
                changed(shard=shard, handlers=with_handlers(self.updates.handlers())),
                engine.in_own_step(self.model),
            ):
                result = self._call_method(data)
                if self.kind != "predict":
                    result = self._checked_logs(result)
                if shard is not None and self.kind == "train":
                    self._require_equal_replicas()
        return result

    def _call_method(self, data: Any) -> Any:
        try:
            return self.method(self.model, data)
        except Exception as error:
            if _TRACED_BRANCH.search(f"{type(error).__name__} {error}"):
                raise RefusedType.of(
                    "compile",
                    f"{self.label} branches in Python on a tensor, which has no value yet when the "
                    "step is compiled. Use `keras.ops.cond` or `keras.ops.where`, or compile with "
                    "`run_eagerly=True`.",
                ) from error
            raise

    def _warn_of_python_state(self, before: dict[str, Any]) -> None:
        names = [
            name for name, now in _plain_attributes(self.model).items() if before.get(name) != now
        ]
        if names and not self.model.run_eagerly:
            warnings.warn(
                f"{self.label} changes `self.{names[0]}`, but on JAX and TensorFlow its Python code runs "
                "only while it is compiled. Keep that value in a `keras.Variable`, and branch on it "
                "with `keras.ops.cond`.",
                stacklevel=2,
            )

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
