"""Compiles a rule to `torch.autograd.Function`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from multigrad.extend import Rule, Tensor

from multigrad_torch.replicas import replicas

# torch has no public way to ask whether `vmap`, `jvp` or another `torch.func` transform is running.
in_transform = torch._C._are_functorch_transforms_active


_version = operator.attrgetter("_version")  # Counts a tensor's edits in place. It is private.


def custom_vjp(rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if in_transform():
        return _Transformable.apply(rule, *inputs)
    if torch.is_inference_mode_enabled():
        return _Transformable.forward(rule, *inputs)
    return _Function.apply(rule, *inputs)


def _edits(tensors: Sequence[Tensor | None]) -> int:
    try:
        return sum(map(_version, tensors))
    except (AttributeError, RuntimeError):  # Inference tensors have no count, and allow no edits.
        return _edits([x for x in tensors if x is not None and not x.is_inference()])


def _edit_error(rule: Rule, part: str) -> Exception:
    return ValueError(
        f"The {part} of op {rule.name!r} changes an argument in place, which on torch changes it "
        "for everyone. Write `x = x * 2` in place of `x *= 2`."
    )


def _remember(ctx: Any, rule: Rule, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    ctx.rule, ctx.averaged_over = rule, replicas.averaged_over()
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*rule.residuals(inputs, results))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, *inputs: Tensor) -> tuple[Tensor, ...]:
        own = list(map(torch.Tensor.detach, inputs))
        if rule.first_call:  # An edit in place is then caught before it harms a weight.
            own = [x.clone() for x in own]
        edits = _edits(own)
        # With the inputs detached, only a closure can start a graph. `apply` restores the mode.
        torch.set_grad_enabled(True)
        results = rule.forward(own)
        if edits != _edits(own):
            raise _edit_error(rule, "forward")
        for index, y in enumerate(results):
            if y.requires_grad:
                raise rule.closure_error()
            # Each result needs its own identity, and an edit to it must not reach an input.
            results[index] = y.clone() if id(y) in map(id, own) else y.detach()
        _remember(ctx, rule, inputs, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        dense, residuals = list(cotangents), ctx.saved_tensors
        # DDP averages gradients only at the end. A rule that clips must see dy as on one device.
        count = 1 if replicas.is_pulling else ctx.averaged_over
        for index, dy in enumerate(dense):
            if dy is not None and (dy.is_sparse or count > 1):
                dense[index] = dy.to_dense() / count
        edits = _edits(watched := [*residuals, *dense])
        gradients = ctx.rule.backward(residuals, dense, ctx.needs_input_grad[1:])
        if edits != _edits(watched):
            raise _edit_error(ctx.rule, "backward")
        if count > 1:
            gradients = [None if dx is None else dx * count for dx in gradients]
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise ctx.rule.forward_mode_error()


class _Transformable(_Function):
    """The form that `torch.func` demands. It inspects a signature on each call, so it is slower."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Rule, *inputs: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        # Edits in place are not counted here, so the forward gets copies.
        return tuple([result.detach() for result in rule.forward([x.clone() for x in inputs])])

    @staticmethod
    def setup_context(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        _remember(ctx, arguments[0], arguments[1:], results)
