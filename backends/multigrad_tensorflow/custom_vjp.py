"""Compiles a rule to `tf.custom_gradient`."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Rule, Tensor

# Only a private function tells whether an active tape tracks a tensor.
from tensorflow.python.eager.record import should_record_backprop

_MAP_REFUSAL = (
    " Nor can TensorFlow differentiate it through `vectorized_map`, which drops custom gradients: "
    "call the op on the whole batch, or take the gradient inside the map."
)


@dataclasses.dataclass
class _Pending:
    """What a backward pass will need."""

    rule: Rule
    needs: list[bool]
    result_count: int
    residuals: Sequence[Tensor] = ()
    in_body: bool = False  # Of a branch or a loop.


def custom_vjp(rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    needs = [x.dtype.is_floating for x in inputs]
    refusal = str(rule.forward_mode_error())
    if not tf.executing_eagerly():
        refusal += _MAP_REFUSAL
    try:
        results = rule.forward([_cut(x, refusal) if x.dtype.is_floating else x for x in inputs])
    except LookupError as error:
        if str(rule.forward_mode_error()) in str(error):
            raise rule.forward_mode_error() from None
        raise
    if should_record_backprop(results):
        raise rule.closure_error()

    pending = _Pending(rule, needs, len(results))
    if tf.executing_eagerly():
        find = lambda: pending  # noqa: E731
    else:
        _keep_while_graph_lives(pending)
        find = weakref.ref(pending)  # type: ignore[assignment]
        results = _refuse_if_rule_is_dropped(results, inputs, refusal)
    # Apart, so that a first derivative does not hand the saved values a cotangent of zeros.
    count = rule.output_count
    results = _attach(results[:count], 0, inputs, find) + _attach(
        results[count:], count, inputs, find
    )
    pending.residuals = rule.residuals(inputs, results)
    if pending.in_body:  # Nodes of the body itself keep their names when it is copied.
        pending.residuals = [tf.identity(x) for x in pending.residuals]
    return results


def _cut(x: Tensor, refusal: str) -> Tensor:
    """Hides the forward from tapes. Forward mode differentiates at once, so it raises here."""
    return tf.stop_gradient(tf.raw_ops.PreventGradient(input=x, message=refusal))


def _refuse_if_rule_is_dropped(
    results: Sequence[Tensor], inputs: Sequence[Tensor], refusal: str
) -> list[Tensor]:
    """`tf.vectorized_map` rebuilds a graph without its custom gradients, which exposes this."""
    tied = tf.identity_n([*results, *inputs])[: len(results)]
    return [tf.raw_ops.PreventGradient(input=y, message=refusal) for y in tied]


def _attach(
    values: list[Tensor], start: int, inputs: Sequence[Tensor], find: Callable[[], Any]
) -> list[Tensor]:
    """Returns `values`, the results from position `start` on, with the rule as their gradient."""
    if not any(y.dtype.is_floating or y.dtype.is_complex for y in values):
        return values

    def backward(*cotangents: Any) -> list[Tensor | None]:
        pending = find()
        full: list[Tensor | None] = [None] * pending.result_count
        for index, dy in enumerate(cotangents, start):
            if dy is not None and (dy.dtype.is_floating or dy.dtype.is_complex):
                full[index] = tf.convert_to_tensor(dy)
        residuals = pending.residuals
        if pending.in_body:
            residuals = _in_graph_being_differentiated(residuals)
        return pending.rule.backward(residuals, full, pending.needs)

    backward = tf.autograph.experimental.do_not_convert(backward)
    return list(tf.custom_gradient(lambda *_: (values, backward))(*inputs))


def _in_graph_being_differentiated(residuals: Sequence[Tensor]) -> Sequence[Tensor]:
    """Under nested tapes, TensorFlow differentiates a copy of each branch and loop body.

    It does not show that copy to a custom gradient, except through this private attribute.
    """
    graph = tf.compat.v1.get_default_graph()
    if (copy := getattr(graph, "_forward_graph", None)) is None:
        return residuals
    return [x if x.graph is graph else copy.get_tensor_by_name(x.name) for x in residuals]


def _keep_while_graph_lives(pending: _Pending) -> None:
    """TensorFlow keeps each graph-mode gradient function for ever, so that one may not own it."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph, pending.in_body = graph.outer_graph, True
    graph.multigrad_pending = getattr(graph, "multigrad_pending", [])
    graph.multigrad_pending.append(pending)
