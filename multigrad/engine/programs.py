"""What a function computes, as a graph of its engine's operations, and what follows from that graph.

Forward mode transposes a backward, which is right only if the backward is linear in `dy`. As in a type
checker, a value is linear if an operation that is linear in some of its arguments gets linear values
there, and constants elsewhere. So `dy * x` is linear, and `dy * dy`, `dy + 1` and `maximum(dy, 0)` are
not, whatever the values. An operation that a plugin doesn't list counts as not linear.
"""

import dataclasses
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from multigrad.base.errors import Unsupported

Groups = Sequence[Container[int]]
"""An operation is linear in the arguments at the positions of any one group, taken together."""


class Linear:
    """The `Groups` that most linear operations have."""

    ALL: Groups = (range(sys.maxsize),)  # As `add` is. With no arguments, the result is zero.
    ALL_BUT_FIRST: Groups = (range(1, sys.maxsize),)  # As `where` is.
    FIRST: Groups = ({0},)
    SECOND: Groups = ({1},)
    EITHER: Groups = ({0}, {1})  # As `matmul` is.

    @staticmethod
    def by_name(*rows: tuple[Groups, str]) -> Mapping[str, Groups]:
        """A table for look-up, from rows that hold their operations' names in one string."""
        return {name: groups for groups, names in rows for name in names.split()}


@dataclasses.dataclass(eq=False)
class Node:
    """One value of a program.

    Attributes:
        name: The operation that gave it, for messages.
        arguments: The values that it depends on. In a loop, they include later ones.
        linear_in: Empty if the operation is not linear.
        is_hidden: Whether the engine differentiates it by something other than its slope.
        size: Its entries, for `peak_size`.
    """

    name: str
    arguments: list["Node"] = dataclasses.field(default_factory=list)
    linear_in: Groups = ()
    is_hidden: bool = False
    size: int = 0

    @classmethod
    def constant(cls, is_zero: bool = False) -> "Node":
        """A value that doesn't depend on the inputs. Zero is also a linear function of them."""
        return cls("constant", linear_in=Linear.ALL if is_zero else ())


class Program(NamedTuple):
    """A function's graph. `is_general` tells whether other values would have given the same one."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    is_general: bool = True

    def nonlinearity(self, variable: str, is_transposed: bool) -> str | None:
        """Why the outputs are not known to be linear in the inputs, which are called `variable`.

        If it `is_transposed`, the engine must also see each step's true slope.
        """
        nodes = _in_order(self.outputs)
        varying = self._varying(nodes)
        linear = {*nodes, *self.inputs}

        def is_linear(node: Node) -> bool:
            return node in self.inputs or any(
                all(
                    x in linear if i in group else x not in varying
                    for i, x in enumerate(node.arguments)
                )
                for group in node.linear_in
            )

        faults: list[Node] = []
        while True:  # A loop's carry counts as linear until its body shows otherwise.
            count = len(linear)
            for node in nodes:
                if node in linear and not is_linear(node):
                    linear.remove(node)
                    if node in varying:
                        faults.append(node)
            if len(linear) == count:
                break
        if not linear.issuperset(self.outputs):
            if not faults:
                return f"it returns a term that doesn't depend on {variable}"
            culprit = faults[0].name
            return f"{variable} goes through `{culprit}`, which is not known to be linear there"
        for node in nodes:
            if is_transposed and node.is_hidden and node in varying:
                return (
                    f"{variable} goes through a stopped or custom gradient, which hides its slope"
                )
        return None

    def peak_size(self) -> int:
        """The most entries that values which depend on the inputs hold at one time."""
        nodes = _in_order(self.outputs)
        varying = self._varying(nodes)
        needed, peak = set(self.outputs), 0
        held = sum(node.size for node in needed & varying)
        for node in reversed(nodes):
            if node in varying:
                new = varying.intersection(node.arguments) - needed
                needed |= new
                held += sum(each.size for each in new)
                peak, held = max(peak, held), held - node.size
        return peak

    def _varying(self, nodes: Sequence[Node]) -> set[Node]:
        """Returns the nodes that depend on the inputs."""
        varying, count = set(self.inputs), -1
        while count < (count := len(varying)):
            varying.update(node for node in nodes if not varying.isdisjoint(node.arguments))
        return varying


def read_linearity(
    record: Callable[[], Program | None], variable: str, is_transposed: bool
) -> tuple[str | None, bool]:
    """Returns the `nonlinearity` of a function that has run, and whether that holds for all values."""
    try:
        program = record()
    except Exception as error:  # As it has run, only the recording can have failed.
        return (
            f"it can't be traced, as when it reads a tensor in Python ({type(error).__name__})",
            False,
        )
    if program is None:
        return "this backend's plugin can't record its operations", False
    return program.nonlinearity(variable, is_transposed), program.is_general


def require_transpose(name: object, record: Callable[[], Program | None]) -> None:
    """Refuses forward mode through an engine's custom gradient, unless `record` shows it to be linear."""
    if reason := read_linearity(record, "dy", is_transposed=True)[0]:
        raise Unsupported.of(
            "forward-mode",
            f"The custom gradient of {name!r} has no forward mode, which needs it to be linear in dy: "
            f"{reason}. Use reverse mode, or write it as a `multigrad.op` with a `jvp` rule.",
        )


def _in_order(outputs: Iterable[Node]) -> list[Node]:
    """The nodes behind the outputs, each after its arguments, except around a loop."""
    order, seen, pending = [], set(), [(node, False) for node in outputs]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((x, False) for x in reversed(node.arguments))]
    return order
