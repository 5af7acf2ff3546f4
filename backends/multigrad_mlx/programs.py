"""Reads MLX's graphs: what a function does to its inputs, and whether a gradient can flow."""

import collections
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from multigrad.extend import Linear, Node, Program, Tensor

from multigrad_mlx.hooks import STOPPED_GRADIENTS
from multigrad_mlx.traces import has_values, tracing

_LINEAR = Linear.by_name(
    (Linear.ALL, "Add Concatenate Subtract Pad SliceUpdate"),
    (Linear.ALL_BUT_FIRST, "Select"),
    (Linear.EITHER, "Convolution Matmul Multiply"),
    (
        Linear.FIRST,
        "AsStrided AsType Broadcast Conjugate Contiguous Depends Divide DynamicSlice ExpandDims FFT "
        "Flatten Full Gather GatherAxis Imag Negative Real Reshape Slice Split Squeeze Transpose "
        "Unflatten",
    ),
    (({0, 1},), "DynamicSliceUpdate"),
    (({0, 2}, {1, 2}), "AddMM"),
)
# By name: the position of its kind among its settings, and the kinds that add or overwrite.
_LINEAR_KINDS = {
    "Reduce": (0, {2}),
    "Scan": (0, {2}),
    "Scatter": (0, {2, 4}),
    "ScatterAxis": (0, {0, 1}),
    "SliceUpdate": (0, {2, 4}),
}
_NO_GRADIENT = {
    *("StopGradient", "ArgPartition", "ArgReduce", "ArgSort", "Equal", "NaNEqual", "NotEqual"),
    *("Greater", "GreaterEqual", "Less", "LessEqual"),
}
_EDGE = re.compile(r"^(\S+) -> (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'^\{ (\d+) \[label ="(\w+)', re.MULTILINE)


def record(
    function: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    constants: Sequence[Tensor],
) -> Program:
    parts: list[dict[str, Any]] = []

    def flat(*arrays: Tensor) -> list[Tensor]:
        return list(function(arrays[: len(inputs)], arrays[len(inputs) :]))

    with tracing("compile"), STOPPED_GRADIENTS.by(_mark_as_stopped):
        mx.export_function(parts.append, flat, *map(mx.zeros_like, [*inputs, *constants]))
    lists = {part["type"]: part[part["type"]] for part in parts if part["type"] in part}
    nodes = {name: Node("input") for name, *_ in lists["inputs"]}
    nodes |= {name: Node.constant(_is_zero(value)) for name, value in lists["constants"]}
    for part in parts:
        if part["type"] == "primitive":
            arguments = [nodes[name] for name, *_ in part["inputs"]]
            nodes |= {name: _node(part, arguments, *form) for name, *form in part["outputs"]}
    given = [nodes[name] for name, *_ in lists["inputs"][: len(inputs)]]
    return Program(given, [nodes[name] for name, *_ in lists["outputs"]])


def _mark_as_stopped(_: object, x: Tensor, **__: object) -> Tensor:
    """The export leaves out `mx.stop_gradient`, and keeps this copy, which Keras has no use for."""
    return mx.contiguous(x, allow_col_major=True)


def _is_zero(value: Tensor) -> bool:
    return value.size == 1 and has_values(value) and not value.item()


def _node(
    part: dict[str, Any], arguments: list[Node], shape: Sequence[int], dtype: mx.Dtype
) -> Node:
    name, settings = part["name"], part["arguments"]
    groups = _LINEAR.get(name, ())
    if name in _LINEAR_KINDS:
        place, kinds = _LINEAR_KINDS[name]
        groups = groups or ({0, len(arguments) - 1},) if int(settings[place]) in kinds else ()
    if not mx.issubdtype(dtype, mx.inexact):
        groups = ()
    is_hidden = name == "Contiguous" and settings[0]
    return Node(name.lower(), arguments, groups, is_hidden, math.prod(shape))


def depends_on(tensor: Tensor, primals: Sequence[Tensor]) -> bool:
    """Only its export for Graphviz shows the graph behind an array."""
    named = {f"primal{index}": x for index, x in enumerate(primals)}
    mx.export_to_dot(drawing := io.StringIO(), end=mx.negative(tensor), **named)
    labels, sources = dict(_LABEL.findall(drawing.getvalue())), collections.defaultdict(list)
    for source, target in _EDGE.findall(drawing.getvalue()):
        sources[target].append(source)
    pending = ['"end"']
    while pending:
        if (node := pending.pop()).startswith('"primal'):
            return True
        if labels.get(node) not in _NO_GRADIENT:
            pending += sources.pop(node, ())
    return False
