"""Vectorizes by TensorFlow's `pfor`, and attaches each op's rule again, as `pfor` drops them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import RefusedValue, Rule, Tensor, mapped, noting

# `tf.vectorized_map` has no hook for a node, and under XLA hides its work in a function.
from tensorflow.python.eager.record import could_possibly_record
from tensorflow.python.ops.parallel_for import control_flow_ops, pfor

from multigrad_tensorflow.custom_gradients import is_custom_rule
from multigrad_tensorflow.gaps import inlining_functions, without_remat
from multigrad_tensorflow.hooks import CUSTOM_GRADIENTS, PFOR_CONVERTERS
from multigrad_tensorflow.rules import makes_copies, marked_by, row_indices, untracked, with_rule

_FEW_ROWS = 32  # Eagerly, a loop over so many is done before a trace would be.


def vectorized(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], at_once: int | None
) -> Sequence[Tensor] | None:
    """The stacked results, or `None` where a loop must do it."""
    if not tf.executing_eagerly():
        return _in_graph(function, inputs, at_once)
    # A tape would trace the gradient of a graph at once, and to all orders.
    if 0 < len(inputs[0]) <= _FEW_ROWS or (len(inputs[0]) and could_possibly_record()):
        return None
    try:
        traced = tf.function(lambda: _in_graph(function, inputs, at_once), autograph=False)
        graph = traced.get_concrete_function()
    except Exception:  # It may need values. A real fault shows again in the loop.
        if not len(inputs[0]):
            raise
        return None
    return graph()


def _in_graph(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], at_once: int | None
) -> Sequence[Tensor] | None:
    is_traced = has_own_gradient = False

    @tf.autograph.experimental.do_not_convert
    def on_row(index: Tensor) -> list[Tensor]:
        nonlocal is_traced
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        with (
            noting(row_indices=(*row_indices(), index)),
            inlining_functions(),
            without_remat(),
            CUSTOM_GRADIENTS.by(note_custom_gradient),
        ):
            results = function(*[tf.gather(x, index) for x in inputs])
        traced_rows.append((index, graph.get_operations()[start:]))
        _refuse_rows_of_ended_maps(traced_rows[-1][1])
        is_traced = True
        own = set(traced_rows[-1][1])
        if has_own_gradient or _reaches_loop(results, lambda node: node not in own):
            raise NotImplementedError  # It is caught below.
        return results

    def note_custom_gradient(proceed: Callable[..., Any], function: Any, *arguments: Any) -> Any:
        """Only a loop keeps it."""
        nonlocal has_own_gradient
        has_own_gradient |= is_custom_rule(function)
        return proceed(function, *arguments)

    traced_rows: list[tuple[Tensor, list[tf.Operation]]] = []
    count = inputs[0].shape[0]
    try:
        with PFOR_CONVERTERS.by(_converter):
            results = control_flow_ops._pfor_impl(
                on_row,
                tf.shape(inputs[0])[0] if count is None else count,
                fallback_to_while_loop=True,
                parallel_iterations=at_once if at_once and count and at_once < count else None,
                warn=False,
            )
    except Exception:  # Once the function has been traced, only the vectorizing can have failed.
        if not is_traced:
            raise
        return None
    for index, nodes in traced_rows:
        _mark_as_ended(index, nodes)
    return results


def _reaches_loop(outputs: Sequence[Tensor], is_outside: Callable[[tf.Operation], bool]) -> bool:
    """Whether the outputs depend on a loop, which `pfor` may vectorize into code that fails.

    A loop inside an op's forward is left to that op.
    """
    pending, seen = [y.op for y in outputs], set()
    while pending:
        if (node := pending.pop()) in seen or is_outside(node):
            continue
        if node.type.endswith(("While", "PartitionedCall")):
            return True
        seen.add(node)
        marked = marked_by(node)
        pending += [x.op for x in node.inputs[marked[1] if marked else 0 :]]
    return False


def _mark_as_ended(index: Tensor, nodes: Sequence[tf.Operation]) -> None:
    """The nodes that were traced for one row stay in the graph, where they would compute row 0."""
    index.op.multigrad_is_of_ended_map = True
    for node in nodes:
        if any(hasattr(x.op, "multigrad_is_of_ended_map") for x in node.inputs):
            node.multigrad_is_of_ended_map = True


def _refuse_rows_of_ended_maps(nodes: Sequence[tf.Operation]) -> None:
    for node in nodes:
        is_stale = any(hasattr(x.op, "multigrad_is_of_ended_map") for x in node.inputs)
        if is_stale and not hasattr(node, "multigrad_is_of_ended_map"):
            raise RefusedValue.of(
                "closure",
                "The backward of an op closes over a value from inside `multigrad.vmap`, which is gone "
                "when the map is differentiated. Pass it in as an input.",
            )


def _converter(get: Callable[..., Any], registry: Any, kind: str, default: Any = None) -> Any:
    stock = get(registry, kind, default)
    return functools.partial(_REPAIRS[kind], stock) if kind in _REPAIRS else stock


def _identity_n(stock: Callable[..., Any], node: Any) -> Any:
    if makes_copies(node.op):
        copies = untracked([x.t for x in node.inputs])
        return [pfor.wrap(t, x.is_stacked) for t, x in zip(copies, node.inputs, strict=True)]
    marked = marked_by(node.op)
    return stock(node) if marked is None else _with_mapped_rule(node, *marked)


def _prevent_gradient(_: None, node: Any) -> Any:
    message = node.get_attr("message")
    return pfor.wrap(tf.raw_ops.PreventGradient(input=node.stacked_input(0), message=message), True)


def _matmul(stock: Callable[..., Any], node: Any) -> Any:
    """Before TensorFlow 2.22, oneDNN corrupts memory in (n, 1, i, j) @ (j, k). A fifth axis avoids it."""
    x, y = node.inputs
    if y.is_stacked or not x.t.shape.is_compatible_with([None, 1, None, None]):
        return stock(node)
    node.expanddim_inputs_for_broadcast()
    flags = node.get_attr("adj_x"), node.get_attr("adj_y")
    product = tf.matmul(node.input(0).t[None], y.t, adjoint_a=flags[0], adjoint_b=flags[1])
    return pfor.wrap(product[0], True)


_REPAIRS: dict[str, Callable[..., Any]] = {
    "IdentityN": _identity_n,
    "PreventGradient": _prevent_gradient,
    "BatchMatMulV2": _matmul,
}


def _with_mapped_rule(node: Any, rule: Rule, result_count: int, input_count: int) -> list[Any]:
    """The node's inputs are the op's results, its inputs, and the rows' indices, all converted."""
    inputs = node.inputs[result_count:][:input_count]
    if is_mapped := any(x.is_stacked for x in node.inputs[: result_count + input_count]):
        node.stack_inputs(range(result_count))
        rule = mapped(rule, [x.is_stacked for x in inputs])
    results = [tf.stop_gradient(y.t) for y in node.inputs[:result_count]]
    if is_mapped and _reaches_loop(node.op.inputs[:result_count], makes_copies):
        results = rule.forward(untracked([x.t for x in inputs]))  # Only this op becomes a loop.
    results = with_rule(rule, [x.t for x in inputs], results)
    return [*(pfor.wrap(y, is_mapped) for y in results), *node.inputs[result_count:]]
