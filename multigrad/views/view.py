"""The model that `rewrite` returns."""

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
from multigrad.base import nests, saving, sharing
from multigrad.base.errors import Unsupported
from multigrad.base.keras_internals import (
    Functional,
    Untracked,
    building_at_once,
    current_scope,
    in_scope,
    output_spec,
    own_metrics,
    pass_arguments_untouched,
    with_portable_optimizers,
)
from multigrad.base.stateless_trainer import keep_variables_in_inference
from multigrad.engine.plugin import run_as_written
from multigrad.engine.tensors import is_tensor
from multigrad.parametrizations import Prune
from multigrad.variables.models import has_own_step
from multigrad.variables.scope import Scope
from multigrad.views import parts, storing
from multigrad.views.baking import baked
from multigrad.views.changes import Call, Change

_numbers = itertools.count()


@keras.saving.register_keras_serializable("multigrad")
class View(keras.Model):
    """A model that runs another with some changes, and shares its weights. `rewrite` makes one.

    A view's file of weights fits only a view that was made in the same way. As in any `fit` on JAX, no
    other thread can read the shared weights while the view trains.

    Attributes:
        original: The model that was rewritten. For a view of a view, this is the model under both.
        parts: The layers that the view has added, such as a `Prune` for each kernel.
    """

    def __init__(self, original: keras.Layer, changes: Sequence[Change], **kwargs: Any) -> None:
        kwargs.setdefault("dtype", parts.policy_like(original))  # This decides on loss scaling.
        super().__init__(**{**kwargs, "autocast": False})
        pass_arguments_untouched(self)
        self.original = original
        sharing.hold(self, original)
        self.parts = [each.function for each in changes if isinstance(each.function, keras.Layer)]
        self.supports_jit = all(getattr(each.function, "supports_jit", True) for each in changes)
        self._changes, self._key = Untracked(tuple(changes)), Untracked(_key_of(changes))
        self._unchecked = Untracked([len(original.weights)])
        # Keras loads attributes in the order of their names, and this must follow `original`.
        self.unmerged = storing.UnmergedWeights(original, changes)

    def build_like_original(self) -> None:
        """Builds the view if that needs no data."""
        original, inputs = self.original, _inputs_of(self.original)
        if inputs is not None and not all(part.built for part in self.parts):
            output_spec(self.call, inputs)
        if all(each.built for each in (original, *self.parts)):
            shape = (original.get_build_config() or {}).get("input_shape")
            self.build(shape if inputs is None else nests.map_leaves(lambda x: x.shape, inputs))

    def call(self, inputs: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return run_as_written(self._checked_call, (inputs, *args), kwargs, training)

    def _checked_call(self, args: Any, kwargs: Any, training: bool | None) -> Any:
        call = Call(self._changes.value, self._key.value)
        result = self._run(call, training, *args, **kwargs)
        if self._unchecked.value:
            self._check_first(call, bool(training), args, kwargs)
        if len(call.used) < len(self._changes.value):
            self._require_weights(call)
        return result

    def _run(self, call: Call, training: bool | None, /, *args: Any, **kwargs: Any) -> Any:
        if training is not None:
            kwargs["training"] = training
        return call.run(self, functools.partial(self.original, *args, **kwargs), training)

    def _check_first(self, call: Call, training: bool, args: Any, kwargs: Any) -> None:
        """Raises if a key has had no effect, in training or in inference."""
        changes = self._changes.value
        is_grown = any(count != len(self.original.weights) for count in self._unchecked.value)
        if is_grown and any(each.kind != "activations" for each in changes):
            raise ValueError(
                f"{self.original.name!r} has made weights since it was rewritten, which no key could "
                "match. Call it once on real inputs, and then rewrite it."
            )

        call.key = next(_numbers)  # A trace that the engine has kept would hide what it uses.
        for mode in (not training, training):
            if call.idle() or (mode != training and not all(part.built for part in self.parts)):
                _on_shapes(self._run, call, mode, args, kwargs)
        if found := call.idle():
            raise ValueError(_idle_message(found[0], call))
        self._unchecked.value.clear()

    def _require_weights(self, call: Call) -> None:
        """Raises if the original no longer has a rewritten weight, as after Keras's `quantize`."""
        unread = [x for x in call.unused() if x.kind == "weights"]
        present = set(map(id, self.original.weights)) if unread else ()
        if lost := [each.path for each in unread if id(each.target) not in present]:
            raise ValueError(
                f"The view rewrites {lost[0]!r}, which {self.original.name!r} no longer has. To quantize "
                "a view's weights with Keras, `bake` it first."
            )

    def bake(self, weights_only: bool = False) -> keras.Model:
        """Returns a plain, uncompiled copy of the original that holds the rewritten weights.

        The copy is made by saving and loading, so custom layers need a `get_config`. If a `Prune` has
        steps left, `bake` warns. In a LoRA layer, the kernel and the two factors are rewritten
        separately, so their sum is neither sparse nor rounded.

        Args:
            weights_only: Accepts that the copy lacks the view's `outputs` and `activations`.
        """
        plain = baked(self.original, self._changes.value, weights_only)
        if early := [x for x in self.parts if isinstance(x, Prune) and x.awaits_steps()]:
            warnings.warn(
                f"`Prune` has taken {int(early[0].step.numpy())} of its {early[0].steps} steps, so the "
                "baked model has fewer zeros than asked for. Train the view on, with `training=True`.",
                stacklevel=2,
            )
        return plain

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """Finds a layer of the original."""
        return self.original.get_layer(name, index)

    @property
    def input_shape(self) -> Any:
        return self.original.input_shape

    @property
    def output_names(self) -> list[str]:
        """The original's output names, to which `compile` matches a dict of losses."""
        return self.original.output_names

    @property
    def metrics(self) -> list[keras.Metric]:
        """The view's metrics and the original's, which its `call` may update and Keras would leave out."""
        is_model = isinstance(self.original, keras.Model)
        return [*super().metrics, *(own_metrics(self.original) if is_model else ())]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """Does nothing, since the original has already set the masks of its outputs."""

    def make_train_function(self, force: bool = False) -> Any:
        self._require_stock("train", "compute_loss", "compute_metrics")
        return super().make_train_function(force)

    def make_test_function(self, force: bool = False) -> Any:
        self._require_stock("test", "compute_loss", "compute_metrics")
        return super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> Any:
        self._require_stock("predict")
        return super().make_predict_function(force)

    def _require_stock(self, step: str, *methods: str) -> None:
        cls = type(self.original)
        stock = {name: getattr(keras.Model, name) for name in methods}
        own = [f"{step}_step"] if has_own_step(self.original, step) else []
        own += [name for name, method in stock.items() if getattr(cls, name, method) is not method]
        if own:
            raise Unsupported.of(
                "step",
                f"{self.original.name!r} has a `{own[0]}` of its own, which its view would ignore. "
                "Rewrite the networks inside it, and make it from their views. To run Keras's own step "
                "all the same, use `keras.Sequential([view])`.",
            )

    def get_config(self) -> dict[str, Any]:
        changes = storing.encoded(self.original, self._changes.value)
        original = sharing.serialize(self.original)
        original.pop("compile_config", None)
        config = {"name": self.name, "trainable": self.trainable}
        return saving.versioned({**config, "original": original, "changes": changes})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "View":
        config = saving.unversioned(config)
        of_original = saving.entry(config, "original", dict, "view")
        with building_at_once():
            original = sharing.deserialize(of_original)
            if not original.built:  # It is shared with a layer that was loaded before.
                original.build_from_config(of_original.get("build_config"))
            saved = saving.entry(config, "changes", list | tuple, "view")
            changes = storing.decoded(original, saved)
        parts.start(changes)  # For a clone, which gets no weights.
        return cls(original, changes, **config)

    def build_from_config(self, config: dict[str, Any] | None) -> None:
        """Builds only the view. The original and the parts have been built from their own configs."""
        keras.Layer.build_from_config(self, config)

    def get_compile_config(self) -> dict[str, Any]:
        return with_portable_optimizers(super().get_compile_config())


keep_variables_in_inference(View)


def changes_of(model: keras.Layer) -> tuple[keras.Layer, tuple[Change, ...]]:
    """A view's original and its changes. Any other model is its own original, with no changes."""
    return (model.original, model._changes.value) if isinstance(model, View) else (model, ())


def _key_of(changes: Sequence[Change]) -> Hashable:
    """The key for the engine's cached traces. Views that only replace activations alike share one."""
    if any(each.kind == "outputs" or isinstance(each.function, keras.Layer) for each in changes):
        return next(_numbers)
    key = tuple((x.round, x.target, x.function) for x in changes if x.kind == "activations")
    return key if all(isinstance(each[-1], Hashable) for each in key) else next(_numbers)


def _inputs_of(model: keras.Layer) -> Any:
    """The model's symbolic inputs, if it has any."""
    if isinstance(model, Functional):
        return model.input
    return getattr(model, "inputs", [None])[0] if isinstance(model, keras.Sequential) else None


def _on_shapes(run: Callable[..., Any], call: Call, training: bool, args: Any, kwargs: Any) -> None:
    (leaves, structure), outer = nests.flatten((args, kwargs)), current_scope()
    arrays = [index for index, x in enumerate(leaves) if is_tensor(x) or hasattr(x, "shape")]
    specs = [keras.KerasTensor(_known(leaves[i].shape), leaves[i].dtype) for i in arrays]

    def traced(*tensors: Any) -> Any:
        args, kwargs = nests.unflatten(structure, nests.replaced(leaves, arrays, tensors))
        # Keras's own scope would hide the values that a stateless trainer has given.
        return in_scope(outer, Scope().run, run, call, training, *args, **kwargs)

    output_spec(traced, *specs)


def _known(shape: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _idle_message(change: Change, call: Call) -> str:
    start = f"`{change.kind}` has {change.key}"
    if change.kind == "activations":
        found = ", ".join(sorted(call.activations)) or "none"
        return f"The model never calls {change.path!r} as an activation. Its others are: {found}."
    if change.kind == "outputs":
        return f"{start}, but no layer that it matches ever ran, such as {change.path!r}."
    return (
        f"{start}, but the model never reads its match {change.path!r}. Leave that out of the key."
    )
