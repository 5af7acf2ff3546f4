"""Compiles a rule to `tf.custom_gradient`, and differentiates by a `tf.GradientTape`."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from multigrad.extend import Plugin, Pullback, Refusal, Rule, Tensor, mode

# Only private functions tell whether a tape tracks a tensor, and pause all tapes.
from tensorflow.python.eager.record import (
    could_possibly_record,
    should_record_backprop,
    stop_recording,
)

from multigrad_tensorflow import programs
from multigrad_tensorflow.converter import convertible
from multigrad_tensorflow.exports import exportable, is_converting
from multigrad_tensorflow.maps import vectorized
from multigrad_tensorflow.rules import is_inexact, untracked, with_rule
from multigrad_tensorflow.tapes import taped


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
        return taped(function, primals)

    def depends_on(self, tensor: Tensor, primals: Sequence[Tensor]) -> bool:
        if not primals or not should_record_backprop([tensor]):
            return False
        if (tape := mode().notes["tapes"][id(primals[0])]()) is None:
            return False
        # An open tape would warn. Closing it for a while would change how it nests with others.
        is_open, tape._recording = tape._recording, False
        try:  # A tape tells which of its sources a tensor depends on in no other way.
            with stop_recording():
                gradients = tape.gradient(tensor, list(primals))
        except Refusal:  # It met an op without a backward, on the way to one of them.
            return True
        finally:
            tape._recording = is_open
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
            return self.scan(lambda _, row: ([], on_row(*row)), [], [indices])[1]


def _may_be_tracked(inputs: Sequence[Tensor]) -> list[bool]:
    """Whether a gradient may be taken by each input. In a loop's body, the tapes can't tell yet."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    in_body = getattr(graph, "is_control_flow_graph", False) and could_possibly_record()
    return [is_inexact(x) and (in_body or should_record_backprop([x])) for x in inputs]


def _tracked_first(rule: Rule, inputs: Sequence[Tensor]) -> Rule:
    """Returns a rule that skips unused gradients. TensorFlow asks for all of them, even the data's.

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
