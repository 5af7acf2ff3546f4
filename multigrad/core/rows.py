"""Makes an op under `vmap` run its backward once per row, as it would in a loop.

An engine keeps a result that doesn't depend on the row as one shared value, and sums the rows'
cotangents before the backward sees them. That is the same only if the backward is linear.
"""

from collections.abc import Sequence

from keras import ops
from multigrad.base.flags import setting
from multigrad.core.declaration import Linearity
from multigrad.core.modes import row_marker
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Rule, Tensor
from multigrad.engine.tensors import dtype_of, is_differentiable


def apply_to_each_row(
    rule: Rule, inputs: Sequence[Tensor], marker: Tensor, linearity: Linearity | None
) -> Sequence[Tensor]:
    with setting(row_marker, None):
        if linearity is Linearity.LINEAR:
            return plugin().custom_vjp(rule, inputs)
        return plugin().custom_vjp(_TiedToRow(rule), [*inputs, marker])


class _TiedToRow:
    """Implements `Rule`. Its last input is the row's marker, on which all results depend."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.name, self.first_call = rule, rule.name, rule.first_call
        self.closure_error, self.forward_mode_error = rule.closure_error, rule.forward_mode_error

    @property
    def output_count(self) -> int:
        return self.rule.output_count

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = self.rule.forward(inputs[:-1])
        return [
            ops.where(inputs[-1], y, y) if is_differentiable(dtype_of(y)) else y for y in results
        ]

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return self.rule.residuals(inputs[:-1], results)

    def backward(
        self,
        residuals: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        return [*self.rule.backward(residuals, cotangents, needs[:-1]), None]
