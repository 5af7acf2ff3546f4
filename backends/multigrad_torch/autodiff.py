"""Compiles a rule to `torch.autograd.Function`, and differentiates by `torch.autograd.grad`."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from multigrad.extend import Plugin, Pullback, Rule, Tensor

from multigrad_torch.replicas import replicas

# torch has no public way to ask whether `vmap`, `jvp` or another `torch.func` transform is running.
in_transform = torch._C._are_functorch_transforms_active


_version = operator.attrgetter("_version")  # Counts a tensor's edits in place. It is private.


class TorchAutodiff(Plugin):
    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if in_transform():
            return _Transformable.apply(rule, *inputs)
        if torch.is_inference_mode_enabled():
            return _Transformable.forward(rule, *inputs)
        return _Function.apply(rule, *inputs)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        """Results keep their graph only if something outside can use it, or it would pile up."""
        if torch.is_inference_mode_enabled():
            raise RuntimeError(
                "multigrad's transforms can't differentiate under `torch.inference_mode()`. "
                "Use `torch.no_grad()`."
            )
        if in_transform():
            return _functional_vjp(function, primals)
        recording = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view is a node of its own, so uses of the same tensor by closure don't count.
            inputs = [
                x.view_as(x) if recording and x.requires_grad else x.detach().requires_grad_()
                for x in primals
            ]
            outputs = function(*inputs)
        connected = recording and _reaches_other_leaves(outputs, inputs)

        def pull(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
            pairs = zip(outputs, cotangents, strict=True)
            seeds = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
            found: Sequence[Tensor | None] = [None] * len(inputs)
            keep = torch.is_grad_enabled()
            if seeds and inputs:
                ys, dys = zip(*seeds, strict=True)
                with _pulling():
                    found = torch.autograd.grad(
                        ys, inputs, dys, retain_graph=True, create_graph=keep, allow_unused=True
                    )
            gradients = [
                torch.zeros_like(x) if dx is None else dx.to_dense()
                for x, dx in zip(inputs, found, strict=True)
            ]
            if keep and _reaches_other_leaves(gradients, inputs):
                return gradients
            return [dx.detach() for dx in gradients]

        return outputs if connected else [y.detach() for y in outputs], pull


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


@contextlib.contextmanager
def _pulling() -> Iterator[None]:
    """A GPU's backward would otherwise run on a thread of its own, outside Keras's scopes."""
    with replicas.pulling(), torch.autograd.set_multithreading_enabled(False):
        yield


def _reaches_other_leaves(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether the outputs depend on weights or on the argument of an enclosing derivative."""
    own = {id(x) for x in inputs}
    if any(not x.is_leaf for x in inputs):
        return True
    if any(y.requires_grad and y.is_leaf and id(y) not in own for y in outputs):
        return True
    pending, seen = [y.grad_fn for y in outputs], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if not node.next_functions and id(getattr(node, "variable", None)) not in own:
            return True
        pending += [parent for parent, _ in node.next_functions]
    return False


def _functional_vjp(
    function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
) -> tuple[list[Tensor], Pullback]:
    def floats_first(*inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        outputs = function(*inputs)
        return [y for y in outputs if y.is_floating_point()], outputs

    _, pull, outputs = torch.func.vjp(floats_first, *primals, has_aux=True)

    def pullback(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        pairs = [
            pair for pair in zip(outputs, cotangents, strict=True) if pair[0].is_floating_point()
        ]
        with _pulling():
            return list(pull([torch.zeros_like(y) if dy is None else dy for y, dy in pairs]))

    return outputs, pullback
