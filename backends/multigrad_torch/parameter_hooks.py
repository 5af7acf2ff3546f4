"""Runs the hooks of a module's parameter on the gradient of the tensor that stands in for it."""

from typing import Any

import torch
from multigrad.extend import RefusedValue, Tensor, Unfit
from torch._subclasses.fake_tensor import is_fake


class ParameterHooks:
    """Runs one parameter's hooks on each call's own gradient, where torch would run them on the sum.

    If the gradients of two calls come in a row, the hooks are checked to give the same either way.
    """

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name, self.parameter = name, parameter
        self._last: tuple[object, Tensor, Tensor] | None = None  # A call, its gradient, the result.

    def on(self, stand_in: Tensor) -> Tensor:
        if (
            self.parameter._post_accumulate_grad_hooks
        ):  # torch lists hooks only in private attributes.
            raise Unfit(
                f"has a hook that runs after the `grad` of {self.name!r} is set, but Keras trains a copy "
                "of that parameter. Use `register_hook`, or a Keras callback."
            )
        self._last = None
        return _Hooked.apply(stand_in, self) if self.parameter._backward_hooks else stand_in

    def run(self, call: object, gradient: Tensor) -> Tensor:
        result = self._hooked(gradient.clone())  # A hook may edit its argument.
        if is_fake(gradient):
            return result
        last, self._last = self._last, (call, gradient.detach(), result.detach().clone())
        if last is not None and last[0] is not call:
            whole, parts = self._hooked(last[1] + gradient), last[2] + result
            if (whole - parts).norm() > 1e-5 * (last[2].norm() + result.norm()):
                raise RefusedValue.of(
                    "derivative",
                    f"The hook on the parameter {self.name!r} is not linear, and its layer is called more "
                    "than once for one gradient. Make both calls inside one module, or clip in the "
                    "optimizer.",
                )
        return result

    def _hooked(self, gradient: Tensor) -> Tensor:
        for hook in list(self.parameter._backward_hooks.values()):
            gradient = gradient if (new := hook(gradient)) is None else new
        return gradient


class _Hooked(torch.autograd.Function):
    """A custom gradient, so that it meets the same checks as any other."""

    @staticmethod
    def forward(x: Tensor, hooks: ParameterHooks) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ParameterHooks], output: Tensor) -> None:
        ctx.hooks, ctx.call = inputs[1], object()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.hooks.run(ctx.call, gradient), None
