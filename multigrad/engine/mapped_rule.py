"""An op's rule for many rows at once, for an engine whose own map would drop it."""

from collections.abc import Callable, Sequence

from keras import ops
from multigrad.base import nests
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Rule, Tensor


class MappedRule:
    """Implements `Rule`. The inputs that `is_mapped` marks, and all results, have a new first axis."""

    first_call = False  # The rule for one row makes its own checks.

    def __init__(self, rule: Rule, is_mapped: Sequence[bool]) -> None:
        self.rule, self.name, self.is_mapped = rule, rule.name, list(is_mapped)
        self.closure_error, self.forward_mode_error = rule.closure_error, rule.forward_mode_error

    @property
    def output_count(self) -> int:
        return self.rule.output_count

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return _map_some(self.rule.forward, inputs, self.is_mapped)

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return [*inputs, *results]

    def backward(
        self,
        residuals: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        count, needed = len(needs), [index for index, flag in enumerate(needs) if flag]
        is_reached = [False] * count

        def for_one_row(row: Sequence[Tensor]) -> list[Tensor]:
            inputs, results = row[:count], row[count : len(residuals)]
            kept = self.rule.residuals(inputs, results)
            gradients = self.rule.backward(kept, row[len(residuals) :], needs)
            for index in needed:
                if gradients[index] is None:
                    gradients[index] = ops.zeros_like(inputs[index])
                else:
                    is_reached[index] = True
            return [gradients[index] for index in needed]

        if not needed or all(dy is None for dy in cotangents):
            return [None] * count
        is_mapped = self.is_mapped + [True] * (len(residuals) - count)
        is_mapped += [dy is not None for dy in cotangents]
        stacks = _map_some(for_one_row, [*residuals, *cotangents], is_mapped)
        return [
            None if not reached else stack if mapped else ops.sum(stack, axis=0)
            for stack, reached, mapped in zip(
                nests.replaced([None] * count, needed, stacks),
                is_reached,
                self.is_mapped,
                strict=True,
            )
        ]


def _map_some(
    function: Callable[[Sequence[Tensor]], list[Tensor]],
    values: Sequence[Tensor],
    is_mapped: Sequence[bool],
) -> list[Tensor]:
    mapped = [index for index, flag in enumerate(is_mapped) if flag]
    return list(
        plugin().vmap(
            lambda *rows: function(nests.replaced(values, mapped, rows)),
            [values[index] for index in mapped],
        )
    )
