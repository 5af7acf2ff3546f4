"""The least that a plugin with gradients needs: the three required methods, and two for edits in place."""

import torch
from multigrad.extend import Plugin, export_refusal, is_building


class RuleFunction(torch.autograd.Function):
    @staticmethod
    def forward(rule, *inputs):
        return tuple(y.clone() for y in rule.forward(inputs))  # A result may be one of the inputs.

    @staticmethod
    def setup_context(ctx, arguments, results):
        ctx.rule, *inputs = arguments
        ctx.save_for_backward(*ctx.rule.residuals(inputs, results))
        ctx.set_materialize_grads(False)  # An unused result then gets None.

    @staticmethod
    def backward(ctx, *cotangents):
        needs = ctx.needs_input_grad[1:]
        return None, *ctx.rule.backward(ctx.saved_tensors, cotangents, needs)

    @staticmethod
    def jvp(ctx, *tangents):
        raise ctx.rule.forward_mode_error()


class SmallTorchPlugin(Plugin):
    def custom_vjp(self, rule, inputs):
        return RuleFunction.apply(rule, *inputs)

    def vjp(self, function, primals):
        with torch.enable_grad():
            inputs = [x.clone().requires_grad_() for x in primals]
            outputs = function(*inputs)

        def pull(cotangents):
            pairs = zip(outputs, cotangents, strict=True)
            used = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
            if not used:
                return [torch.zeros_like(x) for x in inputs]
            ys, dys = zip(*used, strict=True)
            # The rules must run on this thread, and `create_graph` allows higher derivatives.
            with torch.autograd.set_multithreading_enabled(False):
                found = torch.autograd.grad(ys, inputs, dys, create_graph=True, allow_unused=True)
            return [
                torch.zeros_like(x) if dx is None else dx
                for x, dx in zip(inputs, found, strict=True)
            ]

        return outputs, pull

    def host_call(self, label, function, inputs, results):
        if torch.compiler.is_exporting():
            raise NotImplementedError(export_refusal(label))
        if is_building():
            return [torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in results]
        arrays = function([x.numpy(force=True) for x in inputs], False)
        return [torch.as_tensor(y, device=inputs[0].device) for y in arrays]

    # torch edits tensors in place, so two of the optional methods are needed.
    def as_value(self, held):
        return held.clone()

    def immutable(self, tensor):
        return tensor.as_subclass(Rebinding)


class Rebinding(torch.Tensor):
    __torch_function__ = torch.nn.Parameter.__torch_function__  # Results are plain tensors.
    __iadd__, __isub__ = torch.Tensor.__add__, torch.Tensor.__sub__
    __imul__, __itruediv__ = torch.Tensor.__mul__, torch.Tensor.__truediv__
