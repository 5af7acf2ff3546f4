"""Compiles a rule to `tf.custom_gradient`, and differentiates by a `tf.GradientTape`."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Plugin, Pullback, Rule, Tensor

# Only private functions tell whether a tape tracks a tensor, pause all tapes, and see an export.
from tensorflow.python.eager.record import should_record_backprop, stop_recording
from tensorflow.python.saved_model.save_context import in_save_context

from multigrad_tensorflow.gaps import ESCAPES, with_missing_gradients, without_remat

_MAP_REFUSAL = (
    " Nor can TensorFlow differentiate it through `vectorized_map`, which drops custom gradients: "
    "call the op on the whole batch, or take the gradient inside the map."
)
_tapes: dict[int, tf.GradientTape] = {}  # Of each running `vjp`, by the `id`s of its arguments.


@dataclasses.dataclass
class _Pending:
    """What a backward pass will need."""

    rule: Rule
    dtypes: list[tf.DType]  # Of the inputs.
    result_count: int
    residuals: Sequence[Tensor] | None = None
    in_body: bool = False  # Of a branch or a loop.


class TensorFlowAutodiff(Plugin):
    escapes = ESCAPES

    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with stop_recording():  # Tapes don't know the copies, so they skip the forward.
            # `identity_n` is quicker eagerly, but a graph can optimize away only a plain `identity`.
            in_one = inputs and tf.executing_eagerly()
            copies = tf.identity_n(inputs) if in_one else list(map(tf.identity, inputs))
        results = rule.forward(copies)
        if should_record_backprop(results):
            raise rule.closure_error()

        pending = _Pending(rule, [x.dtype for x in inputs], len(results))
        if tf.executing_eagerly():
            find = lambda: pending  # noqa: E731
        else:
            _keep_while_graph_lives(pending)
            find = weakref.ref(pending)  # type: ignore[assignment]
            results = _refuse_if_rule_is_dropped(rule, results, inputs)
        # Outputs and saved values are attached separately. Together, a first derivative would hand
        # the saved values a cotangent of zeros, and so run the forward again.
        count = rule.output_count
        results = _attach(results[:count], 0, inputs, find) + _attach(
            results[count:], count, inputs, find
        )
        pending.residuals = rule.residuals(inputs, results)
        if pending.in_body:  # Nodes of the body itself keep their names when it is copied.
            pending.residuals = [tf.identity(x) for x in pending.residuals or ()]
        return results

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        # A copy is a node of its own, so uses of the same tensor by closure don't count.
        inputs = [tf.identity(x) for x in primals]
        tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with tape, without_remat(), with_missing_gradients(), _known_by_its_inputs(tape, inputs):
            tape.watch(inputs)
            # A tape seeds each tensor once, even if it is returned twice.
            outputs = [tf.identity(y) for y in function(*inputs)]

        def pull(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
            seeds = zip(outputs, cotangents, strict=True)
            pairs = [(y, dy) for y, dy in seeds if dy is not None and _inexact(y)]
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
                gradients = _tapes[id(primals[0])].gradient(tensor, list(primals))
        except NotImplementedError:  # It met an op without a backward, on the way to one of them.
            return True
        return any(each is not None for each in gradients)

    def map_rows(
        self, function: Callable[[Tensor], list[Tensor]], rows: Tensor
    ) -> Sequence[Tensor]:
        if tf.executing_eagerly():
            return super().map_rows(function, rows)
        return tf.vectorized_map(function, rows, warn=False)


def _refuse_if_rule_is_dropped(
    rule: Rule, results: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """In a graph, forward mode and `tf.vectorized_map` ignore custom gradients, and meet this."""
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
    if not any(_inexact(y) for y in values):
        return values

    def backward(*cotangents: Any) -> list[Tensor | None]:
        pending = find()
        if pending.residuals is None:  # Only forward mode comes this early.
            raise pending.rule.forward_mode_error()
        full: list[Tensor | None] = [None] * pending.result_count
        for index, dy in enumerate(cotangents, start):
            if dy is not None and _inexact(dy):
                full[index] = tf.convert_to_tensor(dy)
        residuals = pending.residuals
        if pending.in_body:
            residuals = _in_graph_being_differentiated(residuals)
        needs = [dtype.is_floating for dtype in pending.dtypes]
        try:
            return pending.rule.backward(residuals, full, needs)
        except NotImplementedError as error:
            if not in_save_context():
                raise
            return [_fails_when_run(dtype, error) for dtype in pending.dtypes]

    if not tf.executing_eagerly():
        backward = tf.autograph.experimental.do_not_convert(backward)
    return list(tf.custom_gradient(lambda *_: (values, backward))(*inputs))


def _fails_when_run(dtype: tf.DType, error: Exception) -> Tensor | None:
    """An export traces every gradient, though no one has asked for it yet."""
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
    """TensorFlow keeps each graph-mode gradient function for ever, so that one may not own it."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph, pending.in_body = graph.outer_graph, True
    graph.multigrad_pending = getattr(graph, "multigrad_pending", [])
    graph.multigrad_pending.append(pending)


def _inexact(x: Tensor) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex


@contextlib.contextmanager
def _known_by_its_inputs(tape: tf.GradientTape, inputs: Sequence[Tensor]) -> Iterator[None]:
    _tapes.update(dict.fromkeys(map(id, inputs), tape))
    try:
        yield
    finally:
        for x in inputs:
            del _tapes[id(x)]
