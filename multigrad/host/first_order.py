"""Makes a host backward refuse to be differentiated. Engines would drop its term silently."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from multigrad.core.contract import ResultSpec, Tensor
from multigrad.core.declaration import Declaration
from multigrad.core.discovery import plugin
from multigrad.core.host_calls import call_host


def call_host_without_gradient(
    declaration: Declaration,
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    results: Sequence[ResultSpec],
) -> Sequence[Tensor]:
    rule = _Refusal(declaration.name, declaration.label, function, results, len(results))
    return plugin().custom_vjp(rule, inputs)


@dataclasses.dataclass(eq=False)
class _Refusal:
    """A `Rule` whose backward raises."""

    name: str
    label: str
    function: Callable[..., Any]
    results: Sequence[ResultSpec]
    output_count: int
    first_call: bool = False

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return call_host(self.label, self.function, inputs, self.results)

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return []

    def backward(self, *_: Any, **__: Any) -> list[Tensor | None]:
        raise self.forward_mode_error()

    def forward_mode_error(self) -> Exception:
        return NotImplementedError(
            f"{self.label} has no second derivative, as its gradient is computed outside the "
            "engine. Write it as a plain op, or pass its gradient through `keras.ops.stop_gradient`."
        )

    closure_error = forward_mode_error
