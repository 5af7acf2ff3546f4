"""Puts an op's `jvp` rule where forward mode would transpose its backward."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.core.declaration import Declaration
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Rule, Tensor
from multigrad.engine.tensors import Spec, cast_derivative, is_differentiable, with_shape

Optional = Sequence[Tensor | None]
Push = Callable[[Sequence[Tensor], Optional], Optional]
"""Takes the residuals and a tangent per input. Returns one per output."""


def transposed(
    rule: Rule,
    push: Push,
    residuals: Sequence[Tensor],
    cotangents: Optional,
    inputs: Sequence[Spec | None],
) -> list[Tensor | None]:
    """Stands in for a backward on cotangents of zero. Its derivative by them is `push`.

    `inputs` has `None` for an input that needs no gradient.
    """
    used = [index for index, dy in enumerate(cotangents) if dy is not None]
    needed = [index for index, spec in enumerate(inputs) if spec is not None]
    sizes = [size for index in needed for size in _open_sizes(inputs[index])]
    stand_in = _Transposed(rule, push, used, needed, inputs, len(residuals))
    zeros = plugin().custom_vjp(stand_in, [*(cotangents[i] for i in used), *residuals, *sizes])
    return nests.replaced([None] * len(inputs), needed, zeros)


def _open_sizes(spec: Any) -> list[Tensor]:
    return [size for size, known in zip(spec.sizes, spec.shape, strict=True) if known is None]


@dataclasses.dataclass(eq=False)
class _Transposed:
    """A `Rule` on the used cotangents, then the op's residuals, then sizes known only at run time."""

    rule: Rule
    push: Push
    used: list[int]
    needed: list[int]
    inputs: Sequence[Any]
    residual_count: int
    first_call = False

    def __post_init__(self) -> None:
        self.name, self.output_count = self.rule.name, len(self.needed)
        self.closure_error = self.rule.closure_error
        self.forward_mode_error = self.rule.forward_mode_error

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        sizes = iter(inputs[len(self.used) + self.residual_count :])
        # Under an engine's map, a result that ignores the rows would be shared among them.
        zero = ops.real(ops.sum(ops.reshape(inputs[0], (-1,))[:0]))
        specs = [self.inputs[index].with_sizes(sizes) for index in self.needed]
        return [ops.broadcast_to(ops.cast(zero, spec.dtype), spec.sizes) for spec in specs]

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return list(inputs[len(self.used) :][: self.residual_count])

    def backward(
        self, residuals: Sequence[Tensor], cotangents: Optional, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * len(needs)
        if all(each is None for each in cotangents):
            return gradients
        tangents = nests.replaced([None] * len(self.inputs), self.needed, cotangents)
        pushed = self.push(residuals, tangents)
        for place, index in enumerate(self.used):
            gradients[place] = pushed[index] if needs[place] else None
        return gradients


def check_tangents(
    returned: Any, declaration: Declaration, structure: nests.Structure, outputs: Sequence[Spec]
) -> list[Tensor | None]:
    """One tangent per output leaf, with that leaf's shape and dtype, or `None`."""
    message = (
        f"The jvp rule of op {declaration.name!r} returned {nests.outline_of(returned)}, but a tangent "
        f"is shaped like the output, {nests.outline(structure, [y.shape for y in outputs])}."
    )
    tangents = nests.align(structure, returned)
    if tangents is None or not all(each is None or hasattr(each, "shape") for each in tangents):
        raise ValueError(message)
    return [
        with_shape(cast_derivative(tangent, spec.dtype), spec.sizes, message)
        if tangent is not None and is_differentiable(spec.dtype)
        else None
        for tangent, spec in zip(tangents, outputs, strict=True)
    ]
