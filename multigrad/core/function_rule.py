"""A `Rule` made of two functions on flat lists, for the parts of an op that are not the user's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from multigrad.base import nests
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor

Function = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclasses.dataclass(eq=False)
class FunctionRule:
    """`backward(inputs, cotangents, needs)` differentiates `function`. `message` is for any refusal."""

    name: str
    function: Function
    backward: Callable[..., list[Tensor | None]]
    message: str
    keeps_inputs: bool = True
    output_count: int = 0
    first_call: bool = False

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = self.function(inputs)
        self.output_count = len(results)
        return results

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return list(inputs) if self.keeps_inputs else []

    def forward_mode_error(self) -> Exception:
        return NotImplementedError(self.message)

    closure_error = forward_mode_error


def first_order_only(
    name: str, message: str, function: Function, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Returns `function(inputs)`, whose derivative raises `message`. For the backward of op `name`.

    An engine would otherwise drop a second derivative's term silently, or pay too much for it.
    """

    def refuse(*_: Any) -> list[Tensor | None]:
        raise NotImplementedError(message)

    return plugin().custom_vjp(FunctionRule(name, function, refuse, message, False), inputs)


def engine_jvp_refusal(label: str) -> str:
    return (
        f"{label} has no derivative in the engine's own forward-mode differentiation, which would not "
        "follow its rules. Use `multigrad.jvp`."
    )


def gradients_of(
    function: Function,
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """A backward that runs `function` again, and lets the engine differentiate it."""
    varied = [index for index, needed in enumerate(needs) if needed]
    if not varied or all(dy is None for dy in cotangents):
        return [None] * len(needs)
    _, pull = plugin().vjp(
        lambda *primals: function(nests.replaced(inputs, varied, primals)),
        [inputs[i] for i in varied],
    )
    return nests.replaced([None] * len(needs), varied, pull(cotangents))
