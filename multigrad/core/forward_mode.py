"""An op in forward mode: its backward is checked for a transpose, or gives way to its `jvp` rule."""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.errors import Unsupported
from multigrad.base.mode import Pull, changed, mode
from multigrad.core.call import Call, dense
from multigrad.core.declaration import BACKWARD, JVP, Declaration, Linearity
from multigrad.core.linearity import require_transpose
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Backward, Gradients, Rule, Tensor, Tensors
from multigrad.engine.tensors import Spec, cast_derivative, is_differentiable, with_shape

FindLinearity = Callable[[], Linearity]


def to_be_transposed(call: Call, linearity: FindLinearity) -> Backward:
    """The backward for a pull of zeros, whose derivative by its cotangents must be the op's tangent."""
    rules = call.layout.arguments

    def through_outputs(
        residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        # No jvp rule can agree with a backward that is not linear.
        must_match = mode().pull is Pull.IN_PLACE_OF_REVERSE and BACKWARD in rules
        if JVP in rules and not (must_match and linearity() is Linearity.NOT_LINEAR):
            return _zeros_that_push(call, residuals, cotangents, needs)
        if BACKWARD in rules:
            require_transpose(call.declaration, linearity())
        with changed(pull=Pull.GRADIENT):  # Any gradients that the backward takes are its own.
            return call.through_backward(residuals, cotangents, needs)

    return through_outputs


def before_forward_mode(rule: Rule, call: Call, linearity: FindLinearity) -> Rule:
    """The rule for a function that forward mode may go through.

    If the engine traces the backward ahead, forward mode meets that plain run, with no rule and no check.
    """

    def on_early_backward() -> None:
        if mode().pull is not Pull.UNKNOWN or not mode().forward_mode_errors:
            return
        if JVP in call.layout.arguments or linearity() in (Linearity.NOT_LINEAR, Linearity.OPAQUE):
            error = Unsupported.of(
                "forward-mode",
                f"{rule.label} has a jvp rule, or needs one, and on this backend forward mode can't "
                "reach it inside a traced loop or branch. Call it outside, or use reverse mode.",
            )
            for found in mode().forward_mode_errors:
                found.append(error)

    return rule.but(on_early_backward=on_early_backward)


def _zeros_that_push(
    call: Call, residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Stands in for the backward on cotangents of zero. Its derivative by them is the jvp rule."""
    used = [index for index, dy in enumerate(cotangents) if dy is not None]
    needed = [index for index, flag in enumerate(needs) if flag]
    specs = list(map(call.specs(residuals)[0].__getitem__, needed))
    # The stand-in's inputs are the used cotangents, the op's residuals, and the sizes that were unknown.
    kept = slice(len(used), len(used) + len(residuals))
    open_sizes = [
        size for x in specs for size, known in zip(x.sizes, x.shape, strict=True) if known is None
    ]

    def zeros(inputs: Tensors) -> list[Tensor]:
        sizes = iter(inputs[kept.stop :])
        # Under an engine's map, a result that ignores the rows would be shared among them.
        zero = ops.real(ops.sum(ops.reshape(inputs[0], (-1,))[:0]))
        return [ops.broadcast_to(ops.cast(zero, x.dtype), x.with_sizes(sizes).sizes) for x in specs]

    def push(residuals: Tensors, given: Gradients, wanted: Sequence[bool]) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * len(wanted)
        if any(each is not None for each in given):
            pushed = _push(call, residuals, nests.replaced([None] * len(needs), needed, given))
            for place, index in enumerate(used):
                gradients[place] = pushed[index] if wanted[place] else None
        return gradients

    stand_in = Rule(call.name, call.label, zeros, push, lambda inputs, _: list(inputs[kept]))
    inputs = [*(cotangents[index] for index in used), *residuals, *open_sizes]
    return nests.replaced([None] * len(needs), needed, plugin().custom_vjp(stand_in, inputs))


def _push(call: Call, residuals: Tensors, tangents: Gradients) -> list[Tensor | None]:
    """Runs the user's jvp rule."""
    arguments = call.layout.arguments[JVP]
    inputs, outputs = call.specs(residuals)
    dx = nests.unflatten(call.form.structure, dense(tangents, inputs))
    known = call.named_by(arguments, residuals, [each is not None for each in tangents])
    returned = arguments.function(dx[0] if len(dx) == 1 else dx, **known)
    return _checked_tangents(returned, call.declaration, call.layout.output_structure, outputs)


def _checked_tangents(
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
