"""Forward mode through an op: by transposing its backward, if that is linear, or by its `jvp` rule.

Each engine's own forward mode is silently wrong for some nesting of a custom rule, so none is used.
"""

from collections.abc import Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.errors import Unsupported
from multigrad.base.mode import Pull, changed, mode
from multigrad.core.call import Call, dense
from multigrad.core.declaration import BACKWARD, JVP, Declaration, Linearity
from multigrad.core.linearity import require_linear
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Backward, Gradients, Rule, Tensor, Tensors
from multigrad.engine.tensors import Spec, cast_derivative, is_differentiable, with_shape


def to_be_transposed(call: Call) -> Backward:
    """Returns the backward to use in forward mode.

    Forward mode pulls zeros, and differentiates the result by those cotangents. So the derivative of
    this backward by its cotangents must be the op's tangent.
    """
    rules = call.layout.arguments

    def through_outputs(
        residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        # Only a transpose is sure to give what reverse mode would, unless the op vouches for its rule.
        must_match = mode().pull is Pull.IN_PLACE_OF_REVERSE and BACKWARD in rules
        is_vouched_for = call.declaration.linearity in (Linearity.LINEAR, Linearity.OPAQUE)
        if JVP in rules and (is_vouched_for or not must_match):
            return _zeros_that_push(call, residuals, cotangents, needs)
        return _checked_backward(call, residuals, cotangents, needs)

    return through_outputs


def before_forward_mode(rule: Rule, call: Call) -> Rule:
    """Wraps the rule of an op that forward mode may later go through.

    In a traced loop or branch, an engine may trace the plain backward in advance. Forward mode then
    transposes that trace and never reaches `to_be_transposed`. This wrapper records an error if that
    would be wrong.
    """
    is_early = False

    def forward(inputs: Tensors) -> list[Tensor]:
        # Forward mode follows the op's rules, and never differentiates its forward.
        with changed(forward_mode_errors=()):
            return rule.forward(inputs)

    def on_early_backward() -> None:
        nonlocal is_early
        is_early = mode().pull is Pull.UNKNOWN and bool(mode().forward_mode_errors)

    def backward(
        residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        nonlocal is_early
        gradients = rule.backward(residuals, cotangents, needs)
        was_early, is_early = is_early, False
        if was_early and not _can_be_transposed(call, residuals, cotangents, needs):
            error = Unsupported.of(
                "forward-mode",
                f"{rule.label} has a jvp rule, or needs one, and on this backend forward mode can't "
                "reach it inside a traced loop or branch. Call it outside, or use reverse mode.",
            )
            for found in mode().forward_mode_errors:
                found.append(error)
        return gradients

    return rule.but(forward=forward, backward=backward, on_early_backward=on_early_backward)


def _checked_backward(
    call: Call, residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
) -> list[Tensor | None]:
    declaration = call.declaration
    is_ruled_out = declaration.linearity in (Linearity.NOT_LINEAR, Linearity.OPAQUE)
    if is_ruled_out and BACKWARD in call.layout.arguments:
        raise Unsupported.of(
            "forward-mode",
            f"{declaration.label} has no forward mode: {declaration.no_transpose_reason}.",
        )
    with changed(pull=Pull.GRADIENT):  # Any gradients that the backward takes are its own.
        gradients = call.through_backward(residuals, cotangents, needs)
        require_linear(call, BACKWARD, call.through_backward, residuals, cotangents, needs)
    return gradients


def _can_be_transposed(
    call: Call, residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
) -> bool:
    if JVP in call.layout.arguments:
        return False
    of_outputs = cotangents[: call.layout.output_count]
    try:
        if any(dy is not None for dy in of_outputs):
            _checked_backward(call, residuals, of_outputs, needs)
    except Unsupported:
        return False
    return True


def _zeros_that_push(
    call: Call, residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Returns zeros in place of the gradients, whose derivative by the cotangents is the jvp rule."""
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
            tangents = nests.replaced([None] * len(needs), needed, given)
            pushed = _push(call, residuals, tangents)
            require_linear(call, JVP, lambda *xs: _push(call, *xs[:2]), residuals, tangents, needs)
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
