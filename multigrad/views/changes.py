"""What a view changes, and one call of a model with those changes.

A view runs its original with visits for `outputs`, in a `functional` for `weights`, and with handlers on
the backend's functions for `activations`.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import keras
from keras import layers, ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.frames import calling_frame, in_rnn_cell, modules_since
from multigrad.base.keras_internals import (
    InCallContext,
    WithoutAutocast,
    autocast_dtype,
    call_context_in,
    takes_training,
)
from multigrad.core.call import Call as OpCall
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.variables.functional import functional
from multigrad.variables.scope import Scope, current_value
from multigrad.variables.state import require_one_write
from multigrad.variables.visits import Stage, Visit, run_rewired
from multigrad.views.activations import Replacements

Kind = Literal["weights", "outputs", "activations"]
# The modules that run an op's rules, and a layer.
_OP, _LAYER = OpCall.__module__, keras.Layer.__module__
# The modules whose calls of an activation are only arithmetic. A fused kernel may take their place.
_ARITHMETIC = {
    cls.call.__module__
    for cls in (
        *(layers.Attention, layers.MultiHeadAttention, layers.GroupQueryAttention),
        *(layers.PReLU, layers.BatchNormalization),
    )
} | {keras.losses.huber.__module__, keras.metrics.AUC.__module__}


class Change(NamedTuple):
    """One weight, layer or activation, and the function or layer that rewrites it.

    Attributes:
        target: The variable, the layer, or the activation's name.
        path: The target's name in errors.
        key: The name in errors of the key that matched the target.
        round: How often the model had been rewritten before. A later round acts on an earlier one's result.
    """

    kind: Kind
    target: Any
    function: Callable[..., Any]
    path: str
    key: str
    round: int


def rewritten_weights(
    changes: Sequence[Change], training: bool | None = False
) -> dict[int, tuple[keras.Variable, Tensor]]:
    """By `id`, each weight that is changed, and what the layers read in its place."""
    values: dict[int, tuple[keras.Variable, Tensor]] = {}
    with WithoutAutocast():
        for change in (each for each in changes if each.kind == "weights"):
            weight = change.target
            value = values[id(weight)][1] if id(weight) in values else current_value(weight)
            values[id(weight)] = weight, apply_to_weight(change, value, training)
    return values


def apply_to_weight(change: Change, value: Tensor, training: bool | None = False) -> Tensor:
    function = change.function
    if isinstance(function, keras.Layer):  # Already built, and `__call__` would double the cost.
        new = function.call(value, **({"training": training} if takes_training(function) else {}))
    else:
        new = function(value)
    if not ops.is_tensor(new) or tuple(new.shape) != tuple(value.shape):
        raise ValueError(
            f"`weights` has {change.key}, whose function turns {change.path!r}, of shape "
            f"{tuple(value.shape)}, into the `{type(new).__name__}` {nests.outline_of(new):.80}. Return a "
            "tensor of that shape, made by `keras.ops`."
        )
    return new


class Call:
    """One call of a model with some changes.

    Attributes:
        key: Calls with equal keys may share the engine's traces.
        used: The indices of the changes that have had an effect.
        activations: The unreplaced activations that the model has called, if any other is replaced.
    """

    def __init__(self, changes: Sequence[Change], key: Hashable) -> None:
        self._changes, self.key = changes, key
        self.used: set[int] = set()
        self.activations: set[str] = set()

    def run(self, view: keras.Layer, call_model: Callable[[], Any], training: bool | None) -> Any:
        self._entry, self._was_in_remat = calling_frame(), plugin().repeats("weight", [])
        self._context = call_context_in(view, training)
        # The last round's block is outermost, and so acts on what the others compute.
        for round_ in sorted({each.round for each in self._changes if each.kind != "weights"}):
            call_model = functools.partial(self._rewired, round_, call_model)
        rewritten = rewritten_weights(self._changes, training)
        if not rewritten:
            return call_model()
        weights, values = zip(*rewritten.values(), strict=True)
        pure = functional(call_model, weights, writes="pass", differentiated_by="a view")
        with WithoutAutocast():
            result, scope = pure(values)
        for index, change in enumerate(self._changes):
            if change.kind == "weights" and id(change.target) in scope.written:
                raise RefusedValue.of(
                    "impure",
                    f"`weights` has {change.key}, which matches {change.path!r}, but its layer assigns to "
                    "that, and would overwrite the original. Leave it out of the key.",
                )
            if change.kind == "weights" and id(change.target) in scope.reads:
                self.used.add(index)
        scope.pass_on_losses(scope.added_losses())
        return result

    def unused(self) -> list[Change]:
        return [each for index, each in enumerate(self._changes) if index not in self.used]

    def idle(self) -> list[Change]:
        """The unused changes that are errors: those of a key with no effect, or of a non-trainable weight."""
        keys = {(self._changes[index].round, self._changes[index].key) for index in self.used}
        return [
            each
            for each in self.unused()
            if (each.round, each.key) not in keys
            or (each.kind == "weights" and not each.target.trainable)
        ]

    def _rewired(self, round_: int, call_model: Callable[[], Any]) -> Any:
        own = {i: each for i, each in enumerate(self._changes) if each.round == round_}
        visits = [
            Visit(each.target, "output", Stage.REWRITE, functools.partial(self._on_output, index))
            for index, each in own.items()
            if each.kind == "outputs"
        ]
        indices = {each.target: i for i, each in own.items() if each.kind == "activations"}
        if not indices:
            return run_rewired(call_model, self.key, visits)
        functions = {name: self._function_of(own[index]) for name, index in indices.items()}
        replacements = Replacements(functions, lambda name: self._reaches(indices[name]))
        result = run_rewired(call_model, self.key, visits, replacements.handlers())
        replacements.forget_logits()
        self.activations |= replacements.seen
        return result

    def _function_of(self, change: Change) -> Callable[..., Any]:
        """The change as a function. A layer gets the view's `training`, and can't write in an RNN's cell."""
        if not isinstance(part := change.function, keras.Layer):
            return part

        def on_write(variable: keras.Variable, value: Tensor) -> None:
            require_one_write(f"The `{type(part).__name__}` for {change.key}", [variable], [value])

        def call(x: Any) -> Any:
            with InCallContext(self._context, autocast_dtype()):
                if in_rnn_cell():
                    return Scope(writes="pass", on_write=on_write).run(part, x)
                return part(x)

        return call

    def _on_output(self, index: int, output: Any) -> Any:
        self._reaches(index)
        change = self._changes[index]
        if (result := self._function_of(change)(output)) is None:
            raise TypeError(
                f"`outputs` has {change.key}, whose function returned None. Return the new output."
            )
        return result

    def _reaches(self, index: int) -> bool:
        """Whether the change applies to the running code. Raises if only its forward pass would get it."""
        change, modules = self._changes[index], modules_since(self._entry)
        if change.kind == "activations" and not _ARITHMETIC.isdisjoint(modules):
            return False
        where = plugin().repeats("weight", []) and not self._was_in_remat and "`keras.remat`"
        if _OP in modules:
            if change.kind == "activations" and _LAYER not in modules[: modules.index(_OP)]:
                return False  # An op is one function, with its own derivative.
            where = "an op"
        if where:
            raise Unsupported.of(
                "derivative",
                f"`{change.kind}` has {change.key}, but {change.path!r} runs inside {where}, whose "
                "gradient would not see the change. Rewrite that part of the model by itself, and call "
                "its view there.",
            )
        self.used.add(index)
        return True
