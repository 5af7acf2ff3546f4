"""`multigrad.Model`."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from multigrad.base import nests, saving
from multigrad.base.keras_internals import (
    Functional,
    Untracked,
    loss_tracker,
    pythonify_logs,
    running_loops,
    weights_of,
    with_attribute,
    with_portable_optimizers,
)
from multigrad.base.stateless_trainer import IS_STATELESS
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.training.own_step import OwnStep, has_call
from multigrad.training.saving import load_run, save_run
from multigrad.training.stateless import StatelessStep
from multigrad.transforms.gradients import grad
from multigrad.variables.models import (
    compiled_loss,
    has_own_step,
    innermost,
    optimizers_of,
    row_count,
)
from multigrad.variables.step import Kind, Step, keep_whole

_NO_LOGS = "<no logs>"
_CALL, _HELD = "multigrad_compile_call", "multigrad_held_optimizers"


class _StaysSubclassable(abc.ABCMeta):
    """Given `inputs` and `outputs`, Keras puts `Functional` among the bases of every class above a model.

    Done to `Model` itself, that would break all its other subclasses.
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

    A step takes `(self, data)`, reads and assigns the model's variables freely, takes gradients with
    `wrt=`, and returns its logs. Optimizers that are attributes are built at their first use, and
    saved with the model.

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
        if not has_call(self) and type(self).build is keras.Model.build:
            self.built = True  # Keras would try to build it by calling it.

    def train_step(self, data: Any) -> dict[str, Tensor]:
        """What Keras's own step does, for an overriding one to call."""
        if (inherited := _inherited_step(self, "train")) is not None:
            return inherited(data)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def scaled_loss() -> tuple[Tensor, Any]:
            y_pred = self(x, training=True)
            loss = compiled_loss(self, x, y, y_pred, sample_weight, training=True)
            return self.optimizer.scale_loss(loss), (loss, y_pred)

        gradients, (loss, y_pred) = grad(scaled_loss, has_aux=True, wrt=self)()
        self.optimizer.apply(gradients, self.trainable_weights)
        loss_tracker(self).update_state(loss, sample_weight=row_count(x))
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def test_step(self, data: Any) -> dict[str, Tensor]:
        """What Keras's own step does, for an overriding one to call."""
        if (inherited := _inherited_step(self, "test")) is not None:
            return inherited(data)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        y_pred = self(x, training=False)
        loss = compiled_loss(self, x, y, y_pred, sample_weight, training=False)
        loss_tracker(self).update_state(loss, sample_weight=row_count(x))
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def predict_step(self, data: Any) -> Any:
        """What Keras's own step does, for an overriding one to call."""
        if (inherited := _inherited_step(self, "predict")) is not None:
            return inherited(data)
        return self(keras.utils.unpack_x_y_sample_weight(data)[0], training=False)

    def make_train_function(self, force: bool = False) -> Any:
        return _make_function(self, "train", super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> Any:
        return _make_function(self, "test", super().make_test_function, force)

    def make_predict_function(self, force: bool = False) -> Any:
        return _make_function(self, "predict", super().make_predict_function, force)

    def _symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        """Keras would run `call` on the data, and build the optimizer on all the weights."""
        loop = next(running_loops(["fit", "train_on_batch", "evaluate", "test_on_batch"]), None)
        kind = "test" if loop and loop.method in ("evaluate", "test_on_batch") else "train"
        if not has_own_step(self, kind):
            with with_attribute(self, "optimizer", None if has_own_step(self) else self.optimizer):
                super()._symbolic_build(*args, **kwargs)

    def get_metrics_result(self) -> dict[str, Any]:
        """Leaves out the compiled metrics for as long as no step has used them."""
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
        """For a "loss" that a step only returns, Keras would report the 0 of its idle tracker."""
        results = super()._get_metrics_result_or_logs(logs)
        named = [each for each in self.metrics if each.name == "loss"]
        is_tracked = results is not logs and len(named) == 1 and named[0] is loss_tracker(self)
        if is_tracked and not float(plugin().as_tensor(named[0].count)):
            results = {**results, "loss": logs["loss"]}
        return pythonify_logs(results)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras would finalize only the compiled optimizer, and on all the weights."""
        compiled = getattr(self, "optimizer", None)
        if compiled is not None and has_own_step(self):
            with with_attribute(compiled, "finalize_variable_values", self._finalize_optimizers):
                return super().fit(*args, **kwargs)
        history = super().fit(*args, **kwargs)
        if has_own_step(self):
            self._finalize_optimizers()
        return history

    def _finalize_optimizers(self, _: Any = None) -> None:
        held = optimizers_of(self).values()
        for optimizer in {id(each): each for outer in held for each in innermost(outer)}.values():
            if optimizer.built:
                type(optimizer).finalize_variable_values(optimizer, weights_of(optimizer))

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
        """Builds no optimizer: the weights' file says what each was built on."""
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
        save_run(self, store)

    def load_own_variables(self, store: Any) -> None:
        own, extra = saving.split_store(store)
        super().load_own_variables(own)
        load_run(self, extra)


@keras.saving.register_keras_serializable("multigrad")
class FunctionalModel(Model, Functional):
    """What `Model(inputs, outputs)` makes."""


def _make_function(model: Any, kind: Kind, make_as_keras: Callable[..., Any], force: bool) -> Any:
    attribute = f"{kind}_function"
    is_own, made_for = has_own_step(model, kind), f"_multigrad_{kind}_made_for"
    # A compiled step would go on with an optimizer that was replaced, or a frozen layer.
    if is_own:
        parts = [*optimizers_of(model).values(), *model.trainable_variables]
        parts += [bool(model.run_eagerly), bool(model.jit_compile)]
        earlier = vars(model).get(made_for, Untracked([])).value
        force = force or list(map(id, earlier)) != list(map(id, parts))
        vars(model)[made_for] = Untracked(parts)
    if force or getattr(model, attribute) is None:
        setattr(model, attribute, _new_step(model, kind, is_own, make_as_keras))
    return getattr(model, attribute)


def _new_step(model: Model, kind: Kind, is_own: bool, make_as_keras: Callable[..., Any]) -> Step:
    """The function that Keras would make if its step were the right one: the user's, or else its own."""
    plugin("multigrad.Model")
    keep_whole(model)
    if is_own and IS_STATELESS:
        return StatelessStep(model, kind)
    name = f"{kind}_step"

    def run(*args: Any) -> Any:  # Some of Keras's trainers look the step up only when it runs.
        with with_attribute(model, name, method):
            result = function(*args)
        return {} if isinstance(result, dict) and _NO_LOGS in result else result

    def with_some_log(data: Any) -> Any:  # A graph can't carry empty logs round its loop.
        logs = own(data)
        return {_NO_LOGS: ops.zeros(())} if isinstance(logs, dict) and not logs else logs

    step = Step(model, kind, run, is_own)
    if is_own:
        own, method = OwnStep(step), with_some_log
    else:
        method = functools.partial(getattr(keras.Model, name), model)
    with with_attribute(model, name, method):
        make_as_keras(force=True)
    made = getattr(model, f"{kind}_function")
    function = made.function if isinstance(made, Step) else made
    return step


def _inherited_step(model: Model, kind: str) -> Callable[..., Any] | None:
    """The step of a class that `Model` is mixed in front of, if it has one of its own."""
    step = getattr(super(Model, model), f"{kind}_step")
    return None if step.__func__ is getattr(keras.Model, f"{kind}_step") else step


def _remembering_arguments(compile: Callable[..., Any]) -> Callable[..., Any]:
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
