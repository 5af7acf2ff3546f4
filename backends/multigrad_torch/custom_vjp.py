"""Compiles a rule to `torch.autograd.Function`."""

from collections.abc import Sequence
from typing import Any

import torch
from multigrad.extend import Rule, Tensor

# torch has no public way to ask whether `vmap`, `jvp` or another `torch.func` transform is running.
in_transform = torch._C._are_functorch_transforms_active


def custom_vjp(rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return (_Transformable if in_transform() else _Function).apply(rule, *inputs)


def _forward(rule: Rule, *inputs: Tensor) -> tuple[Tensor, ...]:
    if in_transform() or torch.is_inference_mode_enabled():
        return tuple([result.detach() for result in rule.forward(inputs)])
    # A first call gets copies, so that an edit in place is caught before it harms a weight.
    own = [x.detach().clone() if rule.first_call else x.detach() for x in inputs]
    versions = _versions(own)
    with torch.enable_grad():  # With the inputs detached, only a closure can start a graph.
        results = rule.forward(own)
    if any(result.requires_grad for result in results):
        raise rule.closure_error()
    if versions != _versions(own):
        raise _edit_error(rule, "forward")
    # Each result needs its own identity, and an edit to it must not reach an input.
    return tuple([y.clone() if any(y is x for x in own) else y.detach() for y in results])


def _versions(tensors: Sequence[Tensor | None]) -> list[int]:
    return [x._version for x in tensors if x is not None and not x.is_inference()]


def _edit_error(rule: Rule, part: str) -> Exception:
    return ValueError(
        f"The {part} of op {rule.name!r} changes an argument in place, which on torch changes it "
        "for everyone. Write `x = x * 2` in place of `x *= 2`."
    )


def _remember(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
    rule = ctx.rule = arguments[0]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*rule.residuals(arguments[1:], results))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = _forward(*arguments)
        _remember(ctx, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        dense = [x.to_dense() if x is not None and x.is_sparse else x for x in cotangents]
        residuals = ctx.saved_tensors
        versions = _versions([*residuals, *dense])
        gradients = ctx.rule.backward(residuals, dense, ctx.needs_input_grad[1:])
        if versions != _versions([*residuals, *dense]):
            raise _edit_error(ctx.rule, "backward")
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise ctx.rule.forward_mode_error()


class _Transformable(_Function):
    """The form that `torch.func` demands. It inspects a signature on each call, so it is slower."""

    generate_vmap_rule = True
    forward = staticmethod(_forward)  # type: ignore[assignment]
    setup_context = staticmethod(_remember)
