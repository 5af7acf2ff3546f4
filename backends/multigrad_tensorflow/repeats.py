"""Differentiates a function by running it again, in another graph if need be.

TensorFlow's own `recompute_grad` loses the gradient of each tensor that the function closes over. One trace
of the function shows those tensors, and a tape can watch them from any graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Replay, Scope, Tensor, current_value, cut, mode, noting, replaced
from tensorflow.python.eager.record import (
    could_possibly_record,
    should_record_backprop,
    stop_recording,
)
from tensorflow.python.framework import op_def_registry  # Nothing public says that an op has state.

from multigrad_tensorflow.rules import is_inexact, row_indices
from multigrad_tensorflow.tapes import taped

# They count as having state because what they hold may have, or so that they are not dropped.
_HARMLESS = {"While", "If", "Case", "StatefulPartitionedCall", "Assert", "ReadVariableOp"}
_HARMLESS |= {"CheckNumerics", "CheckNumericsV2", "ResourceGather", "VarIsInitializedOp"}


class Repeatable:
    """A function on lists, which has been traced once for inputs like the examples.

    Attributes:
        specs: Those of its results.
        closed: The tensors that it closes over and that may need a gradient, variables' values among them.
        is_pure: Whether another run gives the same, and has no effect.
        asks_to_repeat: Whether something in it wants to be computed again for its gradient.
    """

    def __init__(
        self, function: Callable[[Sequence[Tensor]], list[Tensor]], examples: Sequence[Any]
    ) -> None:
        self._function, self._replay = function, Replay()
        self._scope, requests = Scope(), list[bool]()

        def sample() -> list[Tensor]:
            with stop_recording(), noting(requests_to_repeat=requests):
                inputs = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in examples]
                return list(map(tf.identity, self._scope.run(function, inputs)))

        # In the real graph, its effects would keep this call from being pruned.
        with tf.__internal__.FuncGraph("sample").as_default() as self._graph:
            self.specs = [tf.TensorSpec(y.shape, y.dtype) for y in self._replay.run(sample)]
        self.asks_to_repeat = bool(requests)

    @functools.cached_property
    def is_pure(self) -> bool:
        handles = {id(each._value.handle) for each in self._scope.reads.values()}
        captures = self._graph.external_captures
        if any(x.dtype == tf.resource and id(x) not in handles for x in captures):
            return False
        program = self._graph.as_graph_def()
        nodes = [*program.node, *(x for each in program.library.function for x in each.node_def)]
        kinds = map(op_def_registry.get, {node.op for node in nodes} - _HARMLESS)
        return not any(kind is not None and kind.is_stateful for kind in kinds)

    @functools.cached_property
    def _values(self) -> list[tuple[Any, Tensor]]:
        return [(each, current_value(each)) for each in self._scope.reads.values()]

    @functools.cached_property
    def closed(self) -> list[Tensor]:
        found = [*(value for _, value in self._values), *self._graph.external_captures]
        floats = {id(x): x for x in found if is_inexact(x)}.values()
        # A graph may be differentiated from outside, by tensors that no tape knows yet.
        return [x for x in floats if tf.is_symbolic_tensor(x) or should_record_backprop([x])]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._replay.run(self._on_first_values, *inputs)

    def gradients(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Returns the gradients by the inputs and then by `closed`, with `None` for integers."""
        varied = [index for index, x in enumerate(inputs) if is_inexact(x)]

        def of_varied(*primals: Tensor) -> list[Tensor]:
            with noting(repeated_on=primals):
                return self._on_first_values(*replaced(inputs, varied, primals))

        _, pull = self._replay.run(taped, of_varied, [inputs[i] for i in varied], self.closed)
        by_inputs, by_closed = cut(pull(cotangents), len(varied))
        return replaced([None] * len(inputs), varied, by_inputs) + by_closed

    def _on_first_values(self, *inputs: Tensor) -> list[Tensor]:
        return Scope(self._values).run(self._function, list(inputs))


def can_repeat() -> bool:
    """Whether a gradient is wanted, and a tape will take it from here.

    TensorFlow differentiates a copy of its own loops and branches, which a closure knows nothing of.
    """
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    in_body = getattr(graph, "is_control_flow_graph", False)
    has_tape = not in_body or mode().notes.get("graph_of_tape") is graph
    return could_possibly_record() and has_tape and not row_indices()


def is_repeated_already(inputs: Sequence[Tensor]) -> bool:
    """Whether a function is running again on just these, as the checkpoint that is a loop's body is."""
    primals = mode().notes.get("repeated_on", ())
    return bool(primals) and set(map(id, primals)) == {id(x) for x in inputs if is_inexact(x)}


def ask_to_repeat() -> None:
    """Asks the enclosing loop to recompute its steps for the gradient, which code in its body can't do."""
    mode().notes.get("requests_to_repeat", []).append(True)
