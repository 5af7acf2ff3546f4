"""Hands a function to `torch.compile` as one node, which is then traced by running it.

Dynamo would otherwise interpret its bytecode, and break the graph at anything it does not model.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import Plugin, RefusedValue, Scope, Tensor, Unsupported, in_rnn_cell, noting
from torch._dynamo import nonstrict_trace  # Documented, but exported from no public module.
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_scalar

from multigrad_torch.graph_data import Entry, look_up
from multigrad_torch.released import Marks, is_training
from multigrad_torch.traced_reads import RefusingFrozenReads

# An older Dynamo can't hand an object such as an op to `_store`.
HOLDS_OPS = bool(torch.__version__ >= "2.13")


@dataclasses.dataclass
class _JitCall:
    """One call of `jit`. Its reads of weights leave no graph, unless Keras will call `backward`."""

    keeps_graph: bool
    has_dropped_weights: bool = False


class TorchCompiler(Plugin):
    def compile(
        self, function: Callable[..., Any], purpose: str = "many calls"
    ) -> Callable[..., Any]:
        if purpose in ("elementwise", "small steps"):
            return function
        if purpose == "differentiable":
            # It needs no C++ compiler.
            return torch.compile(_own_code(function), backend="aot_eager")
        return torch.no_grad()(function)  # A compiled graph could not be differentiated twice.

    def jit(
        self, function: Callable[..., Any], around: Callable[..., Any], jit_compile: bool
    ) -> Callable[..., Any]:
        """The first call runs as it is even with `jit_compile`, since it may build optimizers."""
        later = (
            functools.partial(_on_copies, torch.compile(_own_code(function)))
            if jit_compile
            else function
        )

        def call(inputs: Sequence[Any]) -> list[Tensor]:
            nonlocal function
            marks, run = Marks(), _JitCall(keeps_graph=torch.is_grad_enabled() and is_training())
            with noting(jit=run):
                results = around(function, self.on_device(marks.take_off(inputs)))
            function, marks.is_due = later, marks.is_due or run.has_dropped_weights
            return marks.put_on([y.clone() for y in results])  # None may be a variable's memory.

        return call

    def run_as_written(
        self, function: Callable[..., Any], args: Sequence[Any], op_label: str | None = None
    ) -> Any:
        if op_label is None:
            return _uncompiled(function, args)
        if torch.compiler.is_dynamo_compiling():
            if not HOLDS_OPS:
                return _between_graphs(function, *args)
            if any(isinstance(value, np.ndarray) for value in args[0]):  # Dynamo makes it a tensor.
                return _uncompiled(function, args)
            return _as_one_node(op_label, function, *args)
        if torch._C._is_tracing():
            with RefusingFrozenReads(op_label):
                return function(*args)
        try:
            return function(*args)
        except GuardOnDataDependentSymNode as error:  # Keras would drop this one's message.
            raise Unsupported.of(
                "export",
                f"{op_label} branches or loops on its data, which torch.export can't trace.",
            ) from error


@torch.compiler.disable
def _uncompiled(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    return function(*args)


@torch.compiler.disable(reason="A multigrad op inside a compiled graph needs torch 2.13 or later.")
def _between_graphs(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _as_one_node(
    label: str, function: Callable[..., Any], constants: Sequence[Any], tensors: Sequence[Tensor]
) -> Any:
    number = _store(label, function, *[_pin(value) for value in constants])
    return _run(number + 0, list(tensors))  # Dynamo can't guard on that result until it is used.


def _pin(value: Any) -> Any:
    """Makes Dynamo compile again when it meets another value in this place."""
    if isinstance(value, (int, float)):
        return guard_scalar(value)
    if callable(value):
        id(value)  # By default, two closures of the same code count as one function.
    return value


@torch.compiler.assume_constant_result
def _store(label: str, function: Callable[..., Any], *constants: Any) -> int:
    return Entry((label, function, constants)).keep_with_graph()


@nonstrict_trace
def _run(number: int, tensors: Sequence[Tensor]) -> Any:
    label, function, constants = look_up(number)
    scope = Scope()
    result = scope.run(function, constants, tensors)
    if scope.reads:
        variable = next(iter(scope.reads.values()))
        raise RefusedValue.of(
            "closure",
            f"{label} closes over the variable {variable.path!r}, which torch.compile would freeze "
            "at its present value. Pass it in as an input.",
        )
    return result


@torch.compiler.assume_constant_result
def traces_rnn_cell() -> bool:
    """`in_rnn_cell` under Dynamo, whose interpreted callers have private records in place of frames."""
    codes, record = [], InstructionTranslator.current_tx().output.current_tx
    while record is not None:
        codes.append(record.f_code)
        record = getattr(record, "parent", None)
    return in_rnn_cell(codes) or in_rnn_cell()


def _on_copies(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """Calls the function on plain copies, since a compiled graph can't take the class of `immutable`."""
    return function([x.clone() for x in inputs])


def _own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function in a new code object. Dynamo silently stops compiling one after eight variants."""

    def call(*args: Any) -> Any:
        return function(*args)

    call.__code__ = call.__code__.replace()
    return call
