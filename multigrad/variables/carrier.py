"""Takes the variables that a function assigns through a traced loop, branch or checkpoint.

An assignment can't leave a trace, but a result can. So those variables go in and out as tensors, and are
assigned afterwards. Nothing shows which they are until the function has run, so a trace that meets new
ones is abandoned, and made again.

Loops, `ops.cond` and checkpoints all use a `Carrier`. An optimizer inside one takes Keras's portable path,
which changes variables only by `assign`.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
from keras import ops
from multigrad.base.errors import Unsupported
from multigrad.base.mode import changed
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor, Tensors
from multigrad.variables.functional import functional
from multigrad.variables.scope import (
    LossSource,
    add_losses,
    assign_here,
    current_value,
    writes_are_held,
)
from multigrad.variables.state import require_one_write

Result = TypeVar("Result")


class _FoundVariables(Exception):
    """Abandons a trace."""


class Carrier:
    """Passes the variables that one loop, branch or checkpoint assigns through its trace.

    Args:
        label: Names the loop in errors.
        outer: The carrier of a loop whose whole body this is. Both carry the same variables, so they
            search once.

    Attributes:
        variables: The variables that are carried.
        loss_sources: Where each loss came from that the last call added.
    """

    def __init__(self, label: str, outer: "Carrier | None" = None) -> None:
        self.label, self._outer = label, outer
        self.variables: list[keras.Variable] = list(outer.variables) if outer else []
        self.loss_sources: list[LossSource] = []

    def until_found(self, run: Callable[[list[Tensor]], Result]) -> Result:
        """Returns `run(values)` for the carried variables' values, and retries while `call` finds more."""
        while True:
            with contextlib.nullcontext() if self._outer else contextlib.suppress(_FoundVariables):
                return run(list(map(current_value, self.variables)))

    def call(
        self, values: Tensors, function: Callable[..., Result], *args: Any
    ) -> tuple[Result, list[Tensor], list[Tensor]]:
        """Runs the function as a pure one. Returns its result, the new values, and the losses it added."""
        given, is_traced = self.variables[: len(values)], plugin().is_tracing()
        pure = functional(function, given, differentiated_by=self.label)
        with changed(carried=set(map(id, given))) if is_traced else contextlib.nullcontext():
            result, scope = pure(values, *args)
        losses, self.loss_sources = scope.take_losses()
        known = set(map(id, self.variables))
        found = [variable for key, (variable, _) in scope.written.items() if key not in known]
        self.variables += found
        if found and is_traced:
            if self._outer:
                self._outer.variables += found
            raise _FoundVariables
        return result, list(map(scope.get_current_value, self.variables)), losses

    def call_if_traced(
        self, values: Tensors, function: Callable[..., Result], *args: Any
    ) -> tuple[Result, list[Tensor], list[Tensor]]:
        """As `call`, except that untraced code runs directly, and makes its own assignments and losses."""
        if values or plugin().is_tracing():
            return self.call(values, function, *args)
        return function(*args), [], []

    def pass_on(self, values: Tensors, losses: Tensors = ()) -> None:
        """Assigns the variables and adds the losses, as they came out of the engine."""
        if values:
            require_one_write(self.label, self.variables, values)
            assign_here(self.variables, values)
        add_losses(self.loss_sources, losses)

    def refuse_losses(self) -> None:
        if not all(source.is_counted for source in self.loss_sources):
            raise Unsupported.of(
                "impure",
                f"{self.label} can't add a loss when it is traced, by `add_loss` or an activity "
                "regularizer. Return that value, and add it outside.",
            )
        self.loss_sources = []


def cond_with_writes(
    cond: Callable[..., Any], pred: Tensor, true_fn: Callable[[], Any], false_fn: Callable[[], Any]
) -> Any:
    """Stands in for `keras.ops.cond`, whose branches may then assign while a scope holds the writes."""
    return _branch("`keras.ops.cond`", lambda both: cond(pred, *both), [true_fn, false_fn])


def switch_with_writes(
    switch: Callable[..., Any],
    index: Tensor,
    branches: Sequence[Callable[..., Any]],
    *operands: Any,
) -> Any:
    """Stands in for `keras.ops.switch`, as `cond_with_writes` does for `cond`."""
    return _branch("`keras.ops.switch`", lambda each: switch(index, each, *operands), branches)


def _branch(
    label: str, choose: Callable[[Any], Any], branches: Sequence[Callable[..., Any]]
) -> Any:
    if not writes_are_held():
        return choose(branches)
    carrier = Carrier(label)

    def pure(function: Callable[..., Any], values: Tensors) -> Callable[..., Any]:
        def run(*operands: Any) -> tuple[Any, list[Tensor]]:
            # State and seeds can be advanced only in the trace that their values belong to.
            copies = list(map(ops.copy, values))
            result, new, _ = carrier.call_if_traced(copies, function, *operands)
            carrier.refuse_losses()
            return result, new

        return run

    result, new = carrier.until_found(lambda values: choose([pure(x, values) for x in branches]))
    carrier.pass_on(new)
    return result
