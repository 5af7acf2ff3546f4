"""Compiles a rule to `torch.autograd.Function`, and differentiates by `torch.autograd.grad`."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from keras.src.backend.torch.ops.core import (
    get_device,  # `keras.device` sets it. Nothing public reads it.
)
from multigrad.extend import Plugin, Pullback, Rule, Tensor

from multigrad_torch.replicas import replicas

# torch has no public way to ask whether `vmap`, `jvp` or another `torch.func` transform is running.
in_transform = torch._C._are_functorch_transforms_active


_AS_IT_IS = contextlib.nullcontext()
_as_device = functools.cache(torch.device)
_version = operator.attrgetter("_version")  # Counts a tensor's edits in place. It is private.


class TorchAutodiff(Plugin):
    escapes = tuple((torch.Tensor, name) for name in ("__array__", "__float__", "item", "tolist"))

    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        device = _as_device(get_device())
        for x in inputs:
            if x.device != device:  # Each of Keras's ops would move it, but not an operator.
                inputs = [each if each.is_meta else each.to(device) for each in inputs]
                break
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
        for x in inputs:  # From here on, no graph needs to be kept for their sake.
            x._multigrad_is_spent = True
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

    def depends_on(self, tensor: Tensor, primals: Sequence[Tensor]) -> bool:
        ends = [x if x.is_leaf else x.grad_fn for x in primals]  # Held, so that their ids stay.
        ids = set(map(id, ends))
        nodes = (getattr(node, "variable", node) for node in _nodes([tensor]))
        return any(id(each) in ids for each in itertools.chain([tensor], nodes))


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
    ctx.device_type = kind = inputs[0].device.type if inputs else "cpu"
    ctx.autocast = _autocast_dtype(kind)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*rule.residuals(inputs, results))


def _autocast_dtype(kind: str) -> torch.dtype | None:
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _autocast_as_in_forward(ctx: Any) -> contextlib.AbstractContextManager[Any]:
    """What the forward kept has the dtypes that autocast gave it."""
    if _autocast_dtype(ctx.device_type) == ctx.autocast:
        return _AS_IT_IS
    return torch.autocast(ctx.device_type, ctx.autocast, enabled=ctx.autocast is not None)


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
        with _autocast_as_in_forward(ctx):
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
    if any(not x.is_leaf for x in inputs):
        return True
    leaves = [y for y in outputs if y.requires_grad and y.is_leaf]
    ends = (getattr(node, "variable", None) for node in _nodes(outputs) if not node.next_functions)
    return not all(hasattr(x, "_multigrad_is_spent") for x in itertools.chain(leaves, ends))


def _nodes(outputs: Sequence[Tensor]) -> Iterator[Any]:
    """Each node of the graph behind the outputs."""
    pending, seen = [y.grad_fn for y in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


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
