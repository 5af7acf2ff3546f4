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
    if rule.first_call and not in_transform():
        with torch.enable_grad():
            results = rule.forward([x.detach() for x in inputs])
        if any(result.requires_grad for result in results):
            raise rule.closure_error()
    else:
        results = rule.forward(inputs)
    # Each result needs its own identity, even if it repeats an input or another result.
    return tuple([result.detach() for result in results])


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
        return None, *ctx.rule.backward(ctx.saved_tensors, dense, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise ctx.rule.forward_mode_error()


class _Transformable(_Function):
    """The form that `torch.func` demands. It inspects a signature on each call, so it is slower."""

    generate_vmap_rule = True
    forward = staticmethod(_forward)  # type: ignore[assignment]
    setup_context = staticmethod(_remember)
