"""Follows the graph behind an array, which only MLX's export for Graphviz shows."""

import collections
import io
import re
from collections.abc import Container, Iterator, Sequence

import mlx.core as mx

_EDGE = re.compile(r"^(\S+) -> (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'^\{ (\d+) \[label ="(\w+)', re.MULTILINE)
_SOURCE = "a source"
_NO_GRADIENT = {
    *("StopGradient", "ArgPartition", "ArgReduce", "ArgSort", "Equal", "NaNEqual", "NotEqual"),
    *("Greater", "GreaterEqual", "Less", "LessEqual"),
}


def depends_on(tensor: mx.array, primals: Sequence[mx.array]) -> bool:
    return _SOURCE in _behind([tensor], primals, _NO_GRADIENT)


def is_computed_from(array: mx.array, sources: Sequence[mx.array]) -> bool:
    return _SOURCE in _behind([array], sources, ())


def has_other_gradients(arrays: Sequence[mx.array], sources: Sequence[mx.array]) -> bool:
    """Whether a gradient may pass these sources by. Each derivative starts from copies of its arguments."""
    return "Copy" in _behind(arrays, sources, _NO_GRADIENT)


def _behind(
    arrays: Sequence[mx.array], sources: Sequence[mx.array], ends: Container[str]
) -> Iterator[str | None]:
    """The operations that lead to the arrays, as far back as the sources and the operations in `ends`."""
    named = {f"source{index}": x for index, x in enumerate(sources)}
    starts = {f"start{index}": mx.equal(y, y) for index, y in enumerate(arrays)}
    mx.export_to_dot(drawing := io.StringIO(), **starts, **named)
    labels, arguments = dict(_LABEL.findall(drawing.getvalue())), collections.defaultdict(list)
    for argument, node in _EDGE.findall(drawing.getvalue()):
        arguments[node].append(argument)
    pending = [x for name in starts for node in arguments[f'"{name}"'] for x in arguments[node]]
    while pending:
        node = pending.pop()
        yield (label := _SOURCE if node.startswith('"source') else labels.get(node))
        if label != _SOURCE and label not in ends:
            pending += arguments.pop(node, ())
