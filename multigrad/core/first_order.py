"""Refuses a second derivative, where an engine would drop its term silently or pay too much for it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor

Function = Callable[[Sequence[Tensor]], list[Tensor]]


def first_order_only(
    name: str, message: str, function: Function, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Returns `function(inputs)`, whose derivative raises `message`. For the backward of op `name`."""
    return plugin().custom_vjp(_Refusal(name, message, function), inputs)


@dataclasses.dataclass(eq=False)
class _Refusal:
    """A `Rule` whose backward raises."""

    name: str
    message: str
    function: Function
    output_count: int = 0
    first_call: bool = False

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = self.function(inputs)
        self.output_count = len(results)
        return results

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return []

    def backward(self, *_: Any, **__: Any) -> list[Tensor | None]:
        raise self.forward_mode_error()

    def forward_mode_error(self) -> Exception:
        return NotImplementedError(self.message)

    closure_error = forward_mode_error
