"""Compiles a rule to `torch.autograd.Function`.

An eager call runs `_Function` every time. Its plain loops cost less there than `map` or a comprehension.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from multigrad.extend import (
    BACKEND_OPS,
    RefusedValue,
    Rule,
    Tensor,
    mapped,
    mode,
)

from multigrad_torch.exports import already_run
from multigrad_torch.graphs import in_torch_func
from multigrad_torch.released import Marks, Released
from multigrad_torch.replicas import has_group, replicas

get_device = BACKEND_OPS.core.get_device  # `keras.device` sets it. Nothing public reads it.

_AS_IT_IS = contextlib.nullcontext()
_any_autocast = torch._C._is_any_autocast_enabled
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_as_device = functools.cache(torch.device)


def on_device(leaves: Sequence[Any]) -> Sequence[Any]:
    """Moves tensors to Keras's device. Keras's ops do so by themselves, but operators and torch's don't."""
    device = get_device()
    for x in leaves:
        if isinstance(x, torch.Tensor) and not (
            x.is_cpu if device == "cpu" else x.device == _as_device(device)
        ):
            return [
                x.to(device) if isinstance(x, torch.Tensor) and not x.is_meta else x for x in leaves
            ]
    return leaves


def custom_vjp(rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    inputs = on_device(inputs)
    if rule.on_gradient and torch.is_grad_enabled():
        rule.on_gradient([x.requires_grad for x in inputs])
    if torch._C._is_tracing():
        rule, inputs = already_run(rule, inputs)
    if in_torch_func():
        return _Transformable.apply(rule, *inputs)
    if torch.is_inference_mode_enabled():
        return _Transformable.forward(rule, *inputs)
    arguments = [rule]
    for x in inputs:  # As `Function.apply` would.
        if type(x) is Released:
            marks = Marks()
            return marks.put_on(custom_vjp(rule, marks.take_off(inputs)))
        arguments.append(_unwrap_if_dead(x))
    return _apply_in_c(*arguments)


def _edits(tensors: Sequence[Tensor | None]) -> int:
    """How often the tensors were edited in place. Only a private count tells."""
    count = 0
    for x in tensors:
        try:
            count += 0 if x is None else x._version
        except RuntimeError:  # An inference tensor has no count, and allows no edits.
            continue
    return count


def _edit_error(rule: Rule, part: str) -> Exception:
    return RefusedValue.of(
        "impure",
        f"The {part} of op {rule.name!r} changes an argument in place, which on torch changes it "
        "for everyone. Write `x = x * 2` in place of `x *= 2`.",
    )


def _remember(ctx: Any, rule: Rule, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    ctx.rule, ctx.surroundings = rule, _PLAIN
    if _any_autocast() or has_group():
        kind = inputs[0].device.type if inputs else "cpu"
        ctx.surroundings = _Surroundings(kind, _autocast_dtype(kind), replicas.averaged_over())
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*rule.residuals(inputs, results))


class _Surroundings(NamedTuple):
    """What a forward ran in, as far as its backward must follow that."""

    device_type: str | None = None
    autocast: torch.dtype | None = None
    averaged_over: int = 1  # So many processes of DDP.


_PLAIN = _Surroundings()


def _backward_as_in_forward(
    ctx: Any,
    residuals: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    kind, dtype, count = ctx.surroundings
    kind = kind or next((dy.device.type for dy in cotangents if dy is not None), "cpu")
    # DDP averages gradients only at the end. A rule that clips must see dy as on one device.
    if count > 1 and not mode().notes.get("has_own_cotangents"):
        cotangents = [None if dy is None else dy / count for dy in cotangents]
    else:
        count = 1
    is_set = _autocast_dtype(kind) == dtype  # What the forward kept has the dtypes that it gave.
    with _AS_IT_IS if is_set else torch.autocast(kind, dtype, enabled=dtype is not None):
        gradients = ctx.rule.backward(residuals, cotangents, needs)
    return gradients if count == 1 else [None if dx is None else dx * count for dx in gradients]


def _is_wanted(node: Any) -> bool:
    """Whether the running pass uses the gradient that goes to this node. Only a private function tells."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It won't answer for a leaf that `autograd.grad` was asked about.
        return True


def _autocast_dtype(kind: str) -> torch.dtype | None:
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, *inputs: Tensor) -> tuple[Tensor, ...]:
        own = []
        for x in inputs:  # With a copy, an edit in place is caught before it harms a weight.
            own.append(x.detach().clone() if rule.first_call else x.detach())
        edits = _edits(own)
        # With the inputs detached, only a closure can start a graph. `apply` restores the mode.
        torch._C._set_grad_enabled(True)
        results = rule.forward(own)
        if edits != _edits(own):
            raise _edit_error(rule, "forward")
        apart = []  # Each result needs its own identity, and an edit to it must not reach an input.
        for y in results:
            if y.requires_grad:
                raise rule.closure_error()
            for x in own:
                if y is x:
                    y = y.clone()
            apart.append(y.detach())
        _remember(ctx, rule, inputs, apart)
        return tuple(apart)

    @staticmethod
    @torch.compiler.disable  # A compiled step calls `backward`, and Dynamo would rewrite the rule.
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        residuals, dense = ctx.saved_tensors, []
        for dy in cotangents:
            dense.append(dy.to_dense() if dy is not None and dy.is_sparse else dy)
        edits = _edits(watched := [*residuals, *dense])
        rule, needs = ctx.rule, ctx.needs_input_grad[1:]
        if rule.is_costly:
            needs = [_is_wanted(node) for node, _ in ctx.next_functions]
        if ctx.surroundings is _PLAIN and not _any_autocast():
            gradients = rule.backward(residuals, dense, needs)
        else:
            gradients = _backward_as_in_forward(ctx, residuals, dense, needs)
        if edits != _edits(watched):
            raise _edit_error(rule, "backward")
        if rule.on_gradient and not _keeps_graph():
            ctx.rule = (
                None  # It holds the forward's work, which goes when torch frees the saved tensors.
            )
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise ctx.rule.forward_mode_error()


class _Transformable(_Function):
    """The form that `torch.func` demands. It inspects a signature on each call, so it is slower."""

    @staticmethod
    def forward(rule: Rule, *inputs: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        # Edits in place are not counted here, so the forward gets copies.
        return tuple([result.detach() for result in rule.forward([x.clone() for x in inputs])])

    @staticmethod
    def setup_context(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        _remember(ctx, arguments[0], arguments[1:], results)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], rule: Rule, *inputs: Tensor) -> Any:
        """Unlike the one that torch generates, this falls back on a loop, in either pass."""
        pairs = list(zip(inputs, axes[1:], strict=True))
        stacks = [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        rule = mapped(rule, [axis is not None for _, axis in pairs])
        results = custom_vjp(rule, stacks)
        return tuple(results), (0,) * len(results)


# `Function.apply` without its Python, which would add a twentieth to a small call.
_apply_in_c = super(torch.autograd.Function, _Function).apply
