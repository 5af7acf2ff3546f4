"""Follows the graph behind an array, which only MLX's export for Graphviz shows."""

import collections
import io
import re
from collections.abc import Container, Iterator, Sequence

import mlx.core as mx
from multigrad.extend import current_scope, mode, running_loops

from multigrad_mlx.traces import open_traces

_EDGE = re.compile(r"^(\S+) -> (\S+)$", re.MULTILINE)
_OPERATION = re.compile(r'^\{ (\d+) \[label ="(\w+)', re.MULTILINE)
_NO_GRADIENT = {
    *("StopGradient", "ArgPartition", "ArgReduce", "ArgSort", "Equal", "NaNEqual", "NotEqual"),
    *("Greater", "GreaterEqual", "Less", "LessEqual"),
}


def depends_on(tensor: mx.array, primals: Sequence[mx.array]) -> bool:
    return _Graph([tensor], primals).reach(_NO_GRADIENT)[0]


def is_computed_from(array: mx.array, sources: Sequence[mx.array]) -> bool:
    return _Graph([array], sources).reach(())[0]


def are_differentiated(
    arrays: Sequence[mx.array], apart_from: Sequence[mx.array] = ()
) -> list[bool]:
    """Whether an open derivative may reach each, by a way that passes none of `apart_from`.

    A derivative starts from copies of its arguments, which show as such unless they have values already.
    Then only ours and the trainer's are known.
    """
    if "unknown" in open_traces():
        return [True] * len(arrays)
    primals = [*mode().notes.get("primals", ()), *_trained_weights()]
    return _Graph(arrays, primals, apart_from).reach(["StopGradient"], "Copy")


def _trained_weights() -> Iterator[mx.array]:
    keys = [id(x) for loop in running_loops(None) for x in loop.model.trainable_variables]
    scope = current_scope()
    while scope is not None:
        yield from (scope.state_mapping[key] for key in keys if key in scope.state_mapping)
        scope = scope.original_scope


class _Graph:
    """All that leads to some arrays."""

    def __init__(
        self, arrays: Sequence[mx.array], goals: Sequence[mx.array], ends: Sequence[mx.array] = ()
    ) -> None:
        # An array may be a goal itself, and can have only one name.
        named = {"start": [mx.equal(y, y) for y in arrays], "goal": goals, "end": ends}
        names = {f"{kind}{i}": x for kind, each in named.items() for i, x in enumerate(each)}
        mx.export_to_dot(drawing := io.StringIO(), **names)
        self._operations = dict(_OPERATION.findall(drawing.getvalue()))
        self._arguments = collections.defaultdict(list)
        for argument, node in _EDGE.findall(drawing.getvalue()):
            self._arguments[node].append(argument)
        self._starts = [self._arguments[f'"start{index}"'][0] for index in range(len(arrays))]

    def reach(self, barriers: Container[str], operation: str | None = None) -> list[bool]:
        """For each array, whether a goal or this operation lies behind it, and no barrier between."""

        def reaches(start: str) -> bool:
            pending, seen = list(self._arguments[start]), set()
            while pending:
                found = self._operations.get(node := pending.pop(), "")
                if node.startswith('"goal') or found == operation:
                    return True
                if not (node in seen or node.startswith('"end') or found in barriers):
                    seen.add(node)
                    pending += self._arguments[node]
            return False

        return list(map(reaches, self._starts))
