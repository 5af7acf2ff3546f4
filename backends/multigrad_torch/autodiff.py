"""Compiles a rule to `torch.autograd.Function`, and differentiates by `torch.autograd.grad`."""

import contextlib
import contextvars
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from multigrad.extend import Plugin, Pullback, Rule, Tensor
from multigrad.extend._bundled import BACKEND_OPS, MappedRule, gap_refusal, map_refusal, setting
from torch.nn.attention import SDPBackend, sdpa_kernel

from multigrad_torch.replicas import replicas

# torch has no public way to ask whether `vmap`, `jvp` or another `torch.func` transform is running.
in_transform = torch._C._are_functorch_transforms_active
get_device = BACKEND_OPS.core.get_device  # `keras.device` sets it. Nothing public reads it.

_UNMAPPABLE = re.compile("vmap|[Bb]atching rule|functorch|BatchedTensor|have storage")
_NO_DERIVATIVE = re.compile(r"derivative for (\S+) is not implemented")
_AS_IT_IS = contextlib.nullcontext()
_pull_count = 0  # Tells whether a function has taken a gradient.
# The nodes of the arguments of each running `vjp`, where those are not leaves.
_live_views: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("views", default=())
_as_device = functools.cache(torch.device)
_version = operator.attrgetter("_version")  # Counts a tensor's edits in place. It is private.


class TorchAutodiff(Plugin):
    escapes = tuple((torch.Tensor, name) for name in ("__array__", "__float__", "item", "tolist"))
    differentiates_complex = True

    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        device = _as_device(get_device())
        for x in inputs:
            if x.device != device:  # Each of Keras's ops would move it, but not an operator.
                inputs = [each if each.is_meta else each.to(device) for each in inputs]
                break
        return _apply(rule, inputs)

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
        recording, pulls_before = torch.is_grad_enabled(), _pull_count
        with torch.enable_grad():
            # A view is a node of its own, so uses of the same tensor by closure don't count.
            inputs = [
                x.view_as(x) if recording and x.requires_grad else x.detach().requires_grad_()
                for x in primals
            ]
            with setting(
                _live_views, (*_live_views.get(), *(x.grad_fn for x in inputs if x.grad_fn))
            ):
                outputs = function(*inputs)
        if _pull_count != pulls_before:
            _refuse_single_use_backwards(outputs)
        for x in inputs:  # From here on, no graph needs to be kept for their sake.
            x._multigrad_is_spent = True
        connected = recording and _reaches_other_leaves(outputs, inputs)

        def pull(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
            return _released(_gradients(outputs, inputs, cotangents), inputs)

        return outputs if connected else [y.detach() for y in outputs], pull

    def vmap(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        at_once: int | None = None,
    ) -> Sequence[Tensor]:
        try:
            results = torch.func.vmap(function, chunk_size=at_once)(*inputs)
        except RuntimeError as error:
            if not _UNMAPPABLE.search(str(error)):
                raise
            before = _random_state()
            results = super().vmap(function, inputs)
            if not torch.equal(before, _random_state()):  # Unseeded Keras dropout draws from it.
                raise ValueError(map_refusal("draws random numbers")) from None
        return _released(results, [])

    def for_forward_mode(self) -> contextlib.AbstractContextManager[Any]:
        return sdpa_kernel(SDPBackend.MATH)  # The fused kernels' backwards have no derivative.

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
        results = _apply(MappedRule(rule, [axis is not None for _, axis in pairs]), stacks)
        return tuple(results), (0,) * len(results)


def _apply(rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if in_transform():
        return _Transformable.apply(rule, *inputs)
    if torch.is_inference_mode_enabled():
        return _Transformable.forward(rule, *inputs)
    return _Function.apply(rule, *inputs)


@contextlib.contextmanager
def _pulling() -> Iterator[None]:
    """A GPU's backward would otherwise run on a thread of its own, outside Keras's scopes."""
    try:
        with replicas.pulling(), torch.autograd.set_multithreading_enabled(False):
            yield
    except RuntimeError as error:
        if gap := _NO_DERIVATIVE.search(str(error)):
            raise NotImplementedError(gap_refusal("torch", gap[1])) from error
        raise


def _reaches_other_leaves(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether the outputs depend on weights or on the argument of an enclosing derivative."""
    if any(not x.is_leaf for x in inputs):
        return True
    if (live := _live_views.get()) and not set(live).isdisjoint(_nodes(outputs)):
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
    """torch's own pullback would pull zeros through each unused result, so only its graph is used."""
    if not primals:
        return function(), lambda _: []
    graph: list[Sequence[Tensor]] = []

    def record(*inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        graph[:] = function(*inputs), inputs
        return inputs[0], list(graph[0])

    _, _, outputs = torch.func.vjp(record, *primals, has_aux=True)
    return outputs, functools.partial(_gradients, *graph)


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> list[Tensor]:
    global _pull_count
    _pull_count += 1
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
    return [
        torch.zeros_like(x) if dx is None else dx.to_dense() if dx.is_sparse else dx.resolve_conj()
        for x, dx in zip(inputs, found, strict=True)
    ]


def _released(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Drops a graph that nothing outside could use."""
    if in_transform() or (torch.is_grad_enabled() and _reaches_other_leaves(results, inputs)):
        return list(results)
    return [y.detach() for y in results]


def _refuse_single_use_backwards(outputs: Sequence[Tensor]) -> None:
    """`once_differentiable` cuts the graph, and its error node then lies on no path to the inputs."""
    if any(node.name() == "torch::autograd::Error" for node in _nodes(outputs)):
        raise NotImplementedError(gap_refusal("torch", "a backward that is `once_differentiable`"))


def _random_state() -> Tensor:
    device = _as_device(get_device())
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)
