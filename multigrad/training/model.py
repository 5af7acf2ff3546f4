"""`multigrad.Model`."""

import abc
import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from multigrad.base import nests, saving
from multigrad.base.frames import running_loops
from multigrad.base.hooks import TOTAL_LOSSES
from multigrad.base.keras_internals import (
    Functional,
    Untracked,
    compiled_loss,
    loss_tracker,
    pythonify_logs,
    with_attribute,
    with_portable_optimizers,
)
from multigrad.base.stateless_trainer import IS_STATELESS
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.optimizers.model_step import train_step
from multigrad.training.averages import finalizing_averages
from multigrad.training.logs import reset_totals, with_means
from multigrad.training.own_step import has_call
from multigrad.training.saving import RunRecord, load_optimizers, optimizers_as_tree
from multigrad.training.step_functions import make_function
from multigrad.training.stock_callbacks import adapt_stock_callbacks
from multigrad.variables.models import (
    LOG_TOTALS,
    has_own_step,
    optimizers_of,
    outputs_of,
    require_loss,
    row_count,
)

_CALL, _HELD = "multigrad_compile_call", "multigrad_held_optimizers"


# In Keras's NNX mode, its models have a metaclass already.
_METACLASS: Any = abc.ABCMeta if type(keras.Model) is type else type(keras.Model)


class _StaysSubclassable(_METACLASS):
    """Metaclass that keeps Keras from changing the bases of `Model`.

    Given `inputs` and `outputs`, Keras puts `Functional` among the bases of every class above a model. Done
    to `Model` itself, that would break all its other subclasses.
    """

    def __setattr__(cls, name: str, value: Any) -> None:
        if name == "__bases__":
            if cls is Model:
                return
            value = tuple(FunctionalModel if base is Model else base for base in value)
        super().__setattr__(name, value)


@keras.saving.register_keras_serializable("multigrad")
class Model(keras.Model, metaclass=_StaysSubclassable):
    """A `keras.Model` whose `train_step`, `test_step` and `predict_step` run on every backend.

    A step takes `(self, data)`, follows the rules of `multigrad.jit`, and takes gradients with `wrt=`. The
    first two return their logs as a dict of tensors. The model may be subclassed or functional. To mix it
    into another model class, list it first: `class Mine(mg.Model, keras.Sequential)`.

    Steps:
        With a `train_step` of your own, the rules on Python values hold for validation and `predict` too.
        A value that the step has read doesn't change when the variable is later assigned. If the first
        step is refused, the model is left unchanged.

        float64 data arrives as `floatx`, unless a layer computes in float64. In Keras's NNX mode, even
        layers without weights must be built before `fit`. JAX compiles the step again when a variable
        changes that the step only reads, and that the model doesn't hold. torch never compiles the step,
        since a compiled graph can't be differentiated twice.

    Logs:
        `fit` and `evaluate` report a metric's `result()` as it is, and any other scalar as its mean over
        the epoch's rows. A log that is not a scalar is the last batch's.

    Optimizers:
        Those that are attributes are built at their first use. `SwapEMAWeights` swaps in the averages of
        all, and `ModelCheckpoint`, `BackupAndRestore` and `OrbaxCheckpoint` save and resume all.
        `TensorBoard` shows the compiled optimizer, or a held one if that is idle.

    Saving:
        A `.keras` file holds all optimizers and seeds, and the arguments of your own `compile`, which
        loading calls again. `load_weights` restores the same into a model that is compiled in the same
        way. A `keras.Model` with the same layers loads those weights too.

    Replicas:
        On TensorFlow and torch, the first step also runs on made-up rows, to refuse a loss that is a sum
        over rows. A gradient or an assigned weight that differs between the replicas is refused, except
        for the statistics of batch normalization. A draw from `multigrad.random` is the same on all replicas,
        unless its first axis is as long as the batch. Each replica then gets its own rows of one draw.

    Examples:
        >>> class Descending(mg.Model):
        ...     def train_step(self, x):
        ...         loss, grads = mg.value_and_grad(lambda: ops.mean(self(x)), wrt=self)()
        ...         self.optimizer.apply(grads, self.trainable_weights)
        ...         return {"mean": loss}
        >>> x = keras.Input((1,))
        >>> model = Descending(x, keras.layers.Dense(1, kernel_initializer="ones")(x))
        >>> model.compile(keras.optimizers.SGD(0.25))
        >>> model.fit(np.ones((1, 1)), epochs=2, verbose=0).history
        {'mean': [1.0, 0.5]}
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "compile" in vars(cls):
            cls.compile = _remembering_arguments(cls.compile)
        if "get_config" in vars(cls):
            cls.get_config = _portable(cls.get_config)

    def __new__(cls, *args: Any, **kwargs: Any) -> "Model":
        is_functional = cls is Model and (args or "inputs" in kwargs)
        # `keras.Model` withholds the arguments, and its automatic config then saves their defaults.
        return keras.Layer.__new__(FunctionalModel if is_functional else cls, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.__dict__.update({LOG_TOTALS: Untracked({}), RunRecord.PLACE: RunRecord(self)})
        adapt_stock_callbacks(Model)
        if IS_STATELESS:
            TOTAL_LOSSES.always(_require_loss)
        if not has_call(self) and type(self).build is keras.Model.build:
            self.built = True  # Keras would try to build it by calling it.

    def train_step(self, data: Any) -> dict[str, Tensor]:
        """Trains on one batch as Keras does. A step of your own may call this through `super()`."""
        if (inherited := _inherited_step(self, "train")) is not None:
            return inherited(data)
        return train_step(self, data)

    def test_step(self, data: Any) -> dict[str, Tensor]:
        """Evaluates one batch as Keras does. A step of your own may call this through `super()`."""
        if (inherited := _inherited_step(self, "test")) is not None:
            return inherited(data)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        y_pred = outputs_of(self, x, training=False)
        loss = compiled_loss(self, x, y, y_pred, sample_weight, training=False)
        loss_tracker(self).update_state(loss, sample_weight=row_count(x))
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def predict_step(self, data: Any) -> Any:
        """Predicts one batch as Keras does. A step of your own may call this through `super()`."""
        if (inherited := _inherited_step(self, "predict")) is not None:
            return inherited(data)
        return outputs_of(self, keras.utils.unpack_x_y_sample_weight(data)[0], training=False)

    def compiled_loss(
        self, y: Any, y_pred: Any, sample_weight: Any = None, regularization_losses: Any = None
    ) -> Tensor:
        """`compute_loss`, which also feeds the metric "loss", as in Keras 2.

        Keras 3 has this name and `compiled_metrics` on TensorFlow alone.
        """
        loss = self.compute_loss(x=None, y=y, y_pred=y_pred, sample_weight=sample_weight)
        loss_tracker(self).update_state(ops.stop_gradient(loss), sample_weight=row_count(y_pred))
        return loss

    @property
    def compiled_metrics(self) -> keras.Metric:
        """The metrics given to `compile`, as one. As in Keras 2, `update_state` changes no others."""
        return self._compile_metrics or types.SimpleNamespace(update_state=lambda *_, **__: None)

    def make_train_function(self, force: bool = False) -> Any:
        return make_function(self, "train", super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> Any:
        return make_function(self, "test", super().make_test_function, force)

    def make_predict_function(self, force: bool = False) -> Any:
        return make_function(self, "predict", super().make_predict_function, force)

    def _symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        """For an own step, skips Keras's build, which runs `call` and gives the optimizer all weights."""
        loop = next(running_loops(["fit", "train_on_batch", "evaluate", "test_on_batch"]), None)
        kind = "test" if loop and loop.method in ("evaluate", "test_on_batch") else "train"
        if not has_own_step(self, kind):
            with with_attribute(self, "optimizer", None if has_own_step(self) else self.optimizer):
                super()._symbolic_build(*args, **kwargs)

    def get_metrics_result(self) -> dict[str, Any]:
        """Returns the metrics' results, without the compiled metrics until a step has used them."""
        compiled = getattr(self, "_compile_metrics", None)
        if compiled is None or compiled.built or not has_own_step(self):
            # An older Keras gives floats where it can, and a step's logs must be tensors.
            return nests.map_leaves(
                lambda x: ops.convert_to_tensor(x) if isinstance(x, float) else x,
                super().get_metrics_result(),
            )
        results = [(each.name, each.result()) for each in self.metrics if each is not compiled]
        return {
            k: v
            for name, x in results
            for k, v in (x if isinstance(x, dict) else {name: x}).items()
        }

    def _get_metrics_result_or_logs(self, logs: Any) -> Any:
        """Returns the epoch's logs. Keras would give the last batch's, and 0 for an untracked "loss"."""
        logs = with_means(self, logs)
        results = super()._get_metrics_result_or_logs(logs)
        named = [each for each in self.metrics if each.name == "loss"]
        is_tracked = results is not logs and len(named) == 1 and named[0] is loss_tracker(self)
        if is_tracked and not float(plugin().as_tensor(named[0].count)):
            results = {**results, "loss": logs["loss"]}
        return pythonify_logs(results)

    def reset_metrics(self) -> None:
        super().reset_metrics()
        reset_totals(self)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Trains as `keras.Model.fit` does, with the same arguments.

        With a `train_step` of your own, each optimizer that has `use_ema` and took a step gives its own
        weights their averages at the end, before `EarlyStopping` restores the best ones. Keras would
        finalize only the compiled optimizer, and on all the weights.
        """
        is_own = has_own_step(self) and self.compiled
        with finalizing_averages(self) if is_own else contextlib.nullcontext():
            return super().fit(*args, **kwargs)

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        who = f"An argument of the `compile` of {type(self).__name__}"
        call = vars(self).get("_multigrad_compile_call", Untracked(None)).value
        config = super().get_compile_config() if call is None else {_CALL: saving.encode(call, who)}
        if call is None and not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            config["auto_scale_loss"] = False  # Keras forgets that, and would wrap the optimizer.
        held = {name: each for name, each in optimizers_of(self).items() if name.isidentifier()}
        held.pop("optimizer", None)
        return with_portable_optimizers(
            saving.versioned({**config, _HELD: saving.encode(held, who)})
        )

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compiles a loaded model. Its optimizers are built later, on the weights that the file names."""
        config, who = saving.unversioned(config), "An argument of `compile`"
        held = saving.decode(config.pop(_HELD, {"dict": []}), who)
        if _CALL in config:
            args, kwargs = saving.decode(config[_CALL], who)
            self.compile(*args, **kwargs)
        elif type(self).compile is keras.Model.compile:
            self.compile(**keras.saving.deserialize_keras_object(config))
        else:
            super().compile_from_config(config)
        for name, optimizer in held.items():
            if getattr(self, name, None) is None:
                setattr(self, name, optimizer)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        vars(self)[RunRecord.PLACE].save_if_needed_early(store)

    def load_own_variables(self, store: Any) -> None:
        own, extra = saving.split_store(store)
        super().load_own_variables(own)
        vars(self)[RunRecord.PLACE].load_own_variables(extra)

    def get_state_tree(self, value_format: str = "backend_tensor") -> dict[str, Any]:
        """Returns Keras's state tree with all optimizers added, so that Orbax checkpoints hold them."""
        tree = super().get_state_tree(value_format)
        tree["optimizer_variables"]["multigrad"] = optimizers_as_tree(self, value_format)
        return tree

    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        if (held := state_tree.get("optimizer_variables", {}).get("multigrad")) is not None:
            load_optimizers(self, held)
        super().set_state_tree(state_tree)


@keras.saving.register_keras_serializable("multigrad")
class FunctionalModel(Model, Functional):
    """What `Model(inputs, outputs)` makes."""


def _require_loss(
    proceed: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any
) -> Any:
    call = functools.partial(require_loss, proceed) if isinstance(model, Model) else proceed
    return call(model, *args, **kwargs)


def _inherited_step(model: Model, kind: str) -> Callable[..., Any] | None:
    """The step of a class that `Model` is mixed in front of, if it has one of its own."""
    step = getattr(super(Model, model), f"{kind}_step")
    return None if step.__func__ is getattr(keras.Model, f"{kind}_step") else step


def _remembering_arguments(compile: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a subclass's `compile`, so that saving can record its arguments."""

    @functools.wraps(compile)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = compile(self, *args, **kwargs)  # The outermost call is the last to be noted.
        vars(self)["_multigrad_compile_call"] = Untracked((list(args), kwargs))
        return result

    return wrapper


def _portable(get_config: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_config)
    def wrapper(self: Model) -> Any:
        return with_portable_optimizers(get_config(self))

    return wrapper
