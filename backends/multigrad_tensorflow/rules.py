"""Makes a rule the gradient of some results, by `tf.custom_gradient`."""

import dataclasses
import itertools
import math
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Refusal, Rule, Tensor, mode
from tensorflow.python.eager.record import record_operation, stop_recording
from tensorflow.python.saved_model.save_context import in_save_context  # Only it sees an export.

_MAP_REFUSAL = (
    " Nor can TensorFlow differentiate it through `vectorized_map`, which drops custom gradients: "
    "use `multigrad.vmap`."
)
_MARK = re.compile(r"multigrad_rule_(\d+)_")
_COPIES = "multigrad_copies"
_numbers = itertools.count()
_marked: "weakref.WeakValueDictionary[int, _Pending]" = weakref.WeakValueDictionary()


@dataclasses.dataclass
class _Pending:
    """What a backward pass will need."""

    rule: Rule
    dtypes: list[tf.DType]  # Of the inputs.
    result_count: int
    residuals: Sequence[Tensor] | None = None
    in_body: bool = False  # Of a branch or a loop.


def row_indices() -> tuple[Tensor, ...]:
    """The row's index, for each map whose function is being traced."""
    return mode().notes.get("row_indices", ())


def untracked(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copies that no tape knows, so that tapes skip whatever is computed from them."""
    with stop_recording():
        if inputs and row_indices():  # A map must make its own copies in the same way.
            return tf.identity_n([*inputs, *row_indices()], name=_COPIES)[: len(inputs)]
        # `identity_n` is quicker eagerly, but a graph can optimize away only a plain `identity`.
        in_one = inputs and tf.executing_eagerly()
        return tf.identity_n(inputs) if in_one else list(map(tf.identity, inputs))


def makes_copies(node: tf.Operation) -> bool:
    return node.name.rpartition("/")[2].startswith(_COPIES)


def with_rule(rule: Rule, inputs: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
    pending = _Pending(rule, [x.dtype for x in inputs], len(results))
    if tf.executing_eagerly():
        find = lambda: pending  # noqa: E731
    else:
        _keep_while_graph_lives(pending)
        find = weakref.ref(pending)  # type: ignore[assignment]
        results = _refuse_if_rule_is_dropped(rule, results, inputs)
        if row_indices():
            results = _mark(pending, results, inputs)
    # Outputs and saved values are attached separately. Together, a first derivative would hand
    # the saved values a cotangent of zeros, and so run the forward again.
    count = len(results) - rule.count_saved()
    results = _attach(results[:count], 0, inputs, find) + _attach(
        results[count:], count, inputs, find
    )
    pending.residuals = rule.residuals(inputs, results)
    if pending.in_body:  # Nodes of the body itself keep their names when it is copied.
        pending.residuals = [tf.identity(x) for x in pending.residuals or ()]
    return results


def _mark(pending: _Pending, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Adds the node at which a map attaches the rule again. A map looks only at what depends on a row."""
    _marked[number := next(_numbers)] = pending
    tied = [*results, *inputs, *row_indices()]
    return tf.identity_n(tied, name=f"multigrad_rule_{number}_")[: len(results)]


def marked_by(node: tf.Operation) -> tuple[Rule, int, int] | None:
    """The rule, and the numbers of its results and inputs, if the node is a mark."""
    found = _MARK.match(node.name.rpartition("/")[2])
    pending = found and _marked.get(int(found[1]))
    return (pending.rule, pending.result_count, len(pending.dtypes)) if pending else None


def _refuse_if_rule_is_dropped(
    rule: Rule, results: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Adds a node that fails in forward mode and `tf.vectorized_map`, which ignore custom gradients."""
    error = rule.forward_mode_error()
    tied = tf.identity_n([*results, *inputs])[: len(results)]
    try:
        return [tf.raw_ops.PreventGradient(input=y, message=f"{error}{_MAP_REFUSAL}") for y in tied]
    except LookupError:  # Forward mode differentiates at once.
        raise error from None


def _attach(
    values: list[Tensor], start: int, inputs: Sequence[Tensor], find: Callable[[], Any]
) -> list[Tensor]:
    """Returns `values`, the results from position `start` on, with the rule as their gradient."""
    if not any(is_inexact(y) for y in values):
        return values

    def backward(*cotangents: Any) -> list[Tensor | None]:
        pending = find()
        if pending.residuals is None:  # Only forward mode comes this early.
            raise pending.rule.forward_mode_error()
        full: list[Tensor | None] = [None] * pending.result_count
        for index, dy in enumerate(cotangents, start):
            if dy is not None and is_inexact(dy):
                full[index] = tf.convert_to_tensor(dy)
        residuals = pending.residuals
        if pending.in_body:
            residuals = _in_graph_being_differentiated(residuals)
        needs = [dtype.is_floating or dtype.is_complex for dtype in pending.dtypes]
        # Under a tape, a graph's loops and branches get their gradients as soon as they are made.
        if pending.rule.on_early_backward and not tf.executing_eagerly():
            pending.rule.on_early_backward()
        try:
            return pending.rule.backward(residuals, full, needs)
        except Refusal as error:
            if not in_save_context():
                raise
            return [_fails_when_run(dtype, error) for dtype in pending.dtypes]

    if tf.executing_eagerly():  # `tf.custom_gradient` does this too, after inspecting the function.
        attached = list(tf.identity_n(values))
        record_operation("multigrad_rule", attached, list(inputs), backward)
        return attached
    backward = tf.autograph.experimental.do_not_convert(backward)
    lent: list[Tensor | None] = list(values)
    attached = list(tf.custom_gradient(lambda *_: (lent, backward))(*inputs))
    lent[:] = [None] * len(lent)  # TensorFlow 2.20 keeps this list, and in a graph for ever.
    return attached


def _fails_when_run(dtype: tf.DType, error: Exception) -> Tensor | None:
    """Returns a gradient that raises `error` when it runs. An export traces every gradient in advance."""
    if not dtype.is_floating:
        return None
    of_any_shape = tf.compat.v1.placeholder_with_default(tf.constant(math.nan, dtype), None)
    return tf.debugging.check_numerics(of_any_shape, str(error))


def _in_graph_being_differentiated(residuals: Sequence[Tensor]) -> Sequence[Tensor]:
    """Under nested tapes, TensorFlow differentiates a copy of each branch and loop body.

    It does not show that copy to a custom gradient, except through this private attribute.
    """
    graph = tf.compat.v1.get_default_graph()
    if (copy := getattr(graph, "_forward_graph", None)) is None:
        return residuals
    return [x if x.graph is graph else copy.get_tensor_by_name(x.name) for x in residuals]


def _keep_while_graph_lives(pending: _Pending) -> None:
    """Makes the graph own the data. TensorFlow keeps gradient functions for ever, so they must not."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph, pending.in_body = graph.outer_graph, True
    graph.multigrad_pending = getattr(graph, "multigrad_pending", [])
    graph.multigrad_pending.append(pending)


def is_inexact(x: Tensor) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex
