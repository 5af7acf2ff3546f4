"""Compiles a rule to `tf.custom_gradient`, and differentiates by a `tf.GradientTape`."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from multigrad.extend import Plugin, Pullback, Refusal, Rule, Tensor, mode, noting

# Only private functions tell whether a tape tracks a tensor, and pause all tapes.
from tensorflow.python.eager.record import (
    could_possibly_record,
    should_record_backprop,
    stop_recording,
)

from multigrad_tensorflow import programs
from multigrad_tensorflow.converter import convertible
from multigrad_tensorflow.custom_gradients import checking_transposes
from multigrad_tensorflow.exports import exportable, is_converting
from multigrad_tensorflow.gaps import (
    inlining_functions,
    inlining_in_scopes,
    with_missing_gradients,
    without_remat,
)
from multigrad_tensorflow.hooks import STATIC_VALUES
from multigrad_tensorflow.images import with_differentiable_images
from multigrad_tensorflow.maps import vectorized
from multigrad_tensorflow.rules import is_inexact, untracked, with_rule


class TensorFlowAutodiff(Plugin):
    differentiates_complex = True
    record = staticmethod(programs.record)

    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if rule.on_gradient:
            rule.on_gradient(_may_be_tracked(inputs))
        if rule.is_costly:
            rule = _tracked_first(rule, inputs)
        if not tf.executing_eagerly() and is_converting():
            rule = convertible(rule, self.scan)
        results = rule.forward(untracked(inputs))
        if should_record_backprop(results):
            raise rule.closure_error()
        return with_rule(rule, inputs, results)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        # A copy is a node of its own, so uses of the same tensor by closure don't count.
        inputs = [tf.identity(x) for x in primals]
        tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        tapes = {**mode().notes.get("tapes", {}), **dict.fromkeys(map(id, inputs), tape)}
        with (
            exportable("A derivative inside the model"),
            tape,
            without_remat(),
            with_missing_gradients(),
            with_differentiable_images(),
            checking_transposes(),
            inlining_functions() if mode().forward_mode_errors else inlining_in_scopes(),
            STATIC_VALUES.by(_untaped),
            noting(tapes=tapes),
        ):
            tape.watch(inputs)
            # A tape seeds each tensor once, even if it is returned twice.
            outputs = [tf.identity(y) for y in function(*inputs)]

        def pull(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
            seeds = zip(outputs, cotangents, strict=True)
            pairs = [(y, dy) for y, dy in seeds if dy is not None and is_inexact(y)]
            gradients = [None] * len(inputs)
            if pairs and inputs:
                ys, dys = map(list, zip(*pairs, strict=True))
                with with_missing_gradients():
                    gradients = tape.gradient(ys, inputs, dys)
            return [
                tf.zeros_like(x) if dx is None else tf.ensure_shape(self.as_tensor(dx), x.shape)
                for x, dx in zip(inputs, gradients, strict=True)
            ]

        return outputs, pull

    def depends_on(self, tensor: Tensor, primals: Sequence[Tensor]) -> bool:
        if not primals or not should_record_backprop([tensor]):
            return False
        try:  # A tape tells which of its sources a tensor depends on in no other way.
            with stop_recording():
                gradients = mode().notes["tapes"][id(primals[0])].gradient(tensor, list(primals))
        except Refusal:  # It met an op without a backward, on the way to one of them.
            return True
        return any(each is not None for each in gradients)

    def vmap(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        at_once: int | None = None,
    ) -> Sequence[Tensor]:
        with exportable("`multigrad.vmap`"):
            if (results := vectorized(function, inputs, at_once)) is not None:
                return results
            if tf.executing_eagerly() or inputs[0].shape[0] == 0:
                return super().vmap(function, inputs)

            def on_row(index: Tensor) -> list[Tensor]:
                return function(*[x[index] for x in inputs])

            indices = keras.ops.arange(keras.ops.shape(inputs[0])[0], dtype="int32")
            dtypes = [y.dtype for y in on_row(indices[0])]  # The graph prunes this call.
            return tf.map_fn(on_row, indices, fn_output_signature=dtypes)


def _untaped(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with stop_recording():
        return function(*args, **kwargs)


def _may_be_tracked(inputs: Sequence[Tensor]) -> list[bool]:
    """No tape knows a loop's variables, though it will differentiate by them."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    in_body = getattr(graph, "is_control_flow_graph", False) and could_possibly_record()
    return [is_inexact(x) and (in_body or should_record_backprop([x])) for x in inputs]


def _tracked_first(rule: Rule, inputs: Sequence[Tensor]) -> Rule:
    """TensorFlow asks for every gradient, even the data's.

    An eager tape can use only those by the tensors that it tracks. A graph may be differentiated from
    outside, so there the others get a call of their own, which it can drop.
    """
    is_tracked, is_eager = [should_record_backprop([x]) for x in inputs], tf.executing_eagerly()

    def backward(
        residuals: Sequence[Tensor], cotangents: Sequence[Tensor | None], needs: Sequence[bool]
    ) -> list[Tensor | None]:
        pairs = list(zip(needs, is_tracked, strict=True))
        likely = rule.backward(residuals, cotangents, [need and flag for need, flag in pairs])
        if is_eager:
            return likely
        others = rule.backward(residuals, cotangents, [need and not flag for need, flag in pairs])
        return [a if flag else b for a, b, flag in zip(likely, others, is_tracked, strict=True)]

    return rule.but(backward=backward)
