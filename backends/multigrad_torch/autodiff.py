"""Compiles a rule to `torch.autograd.Function`, and differentiates by `torch.autograd.grad`.

An eager call runs `_Function` every time. Its plain loops cost less there than `map` or a comprehension.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from multigrad.extend import (
    BACKEND_OPS,
    Plugin,
    Pullback,
    RefusedValue,
    Rule,
    Tensor,
    Unsupported,
    impure_map,
    in_layer_call,
    is_from_host,
    mapped,
    missing_derivative,
    mode,
    noting,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

from multigrad_torch import fused, programs
from multigrad_torch.custom_gradients import (
    checking_transposes,
    keeping_rows_apart,
    recording_closures,
)
from multigrad_torch.exports import already_run, refuse_tracer
from multigrad_torch.keras_grad import differentiable_keras_grad
from multigrad_torch.released import Marks, Released, is_training, mark
from multigrad_torch.replicas import has_group, replicas

# torch has no public way to ask whether `vmap`, `jvp` or another `torch.func` transform is running.
in_torch_func = torch._C._are_functorch_transforms_active
get_device = BACKEND_OPS.core.get_device  # `keras.device` sets it. Nothing public reads it.

_NO_DERIVATIVE = re.compile(r"derivative for (\S+) is not implemented")
_AS_IT_IS = contextlib.nullcontext()
_any_autocast = torch._C._is_any_autocast_enabled
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead
_as_device = functools.cache(torch.device)


@dataclasses.dataclass
class _Running:
    """A `vjp` whose function is running."""

    views: list[Any]  # The nodes of its arguments, where those are not leaves.
    has_pulled: bool = False  # Whether the function has taken a gradient.


def _running() -> tuple[_Running, ...]:
    return mode().notes.get("vjps", ())


class TorchAutodiff(Plugin):
    differentiates_complex = True
    record = staticmethod(programs.record)

    @staticmethod
    def custom_vjp(rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        device = get_device()
        for x in inputs:
            # Each of Keras's ops would move it, but not an operator.
            if not (x.is_cpu if device == "cpu" else x.device == _as_device(device)):
                inputs = [each if each.is_meta else each.to(device) for each in inputs]
                break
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
                return marks.put_on(TorchAutodiff.custom_vjp(rule, marks.take_off(inputs)))
            arguments.append(_unwrap_if_dead(x))
        return _apply_in_c(*arguments)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        if torch.is_inference_mode_enabled():
            raise RuntimeError(
                "multigrad's transforms can't differentiate under `torch.inference_mode()`. "
                "Use `torch.no_grad()`."
            )
        refuse_tracer("A derivative inside the model")  # Autograd's sizes would become constants.
        # The backwards of the fused attention kernels have no derivative.
        is_nested = mode().forward_mode_errors or mode().watches
        with (
            sdpa_kernel(SDPBackend.MATH) if is_nested else _AS_IT_IS,
            recording_closures(),
            differentiable_keras_grad(),
        ):
            vjp = _functional_vjp if in_torch_func() else _recorded_vjp
            outputs, pull = vjp((marks := Marks()).hidden_from(function), marks.take_off(primals))
        return marks.put_on(outputs), functools.partial(marks.around, pull)

    def entries_in_pull(self, pull: Callable[[Tensor], Sequence[Tensor]], cotangent: Tensor) -> int:
        """The graph has each shape, so nothing needs to run."""
        nodes: list[Any] = []
        with noting(nodes_to_pull=nodes):
            pull(cotangent)
        shapes = (x.shape for node in nodes if node.next_functions for x in node._input_metadata)
        return sum(map(math.prod, shapes))

    def vmap(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        at_once: int | None = None,
    ) -> Sequence[Tensor]:
        refuse_tracer("`multigrad.vmap`")
        if at_once is not None and at_once < len(inputs[0]):
            return _in_groups(functools.partial(self.vmap, function), inputs, at_once)
        if self.frozen_file():  # It can't hold an op under `torch.vmap`, so it loops.
            return super().vmap(function, inputs)
        marks, pulls = Marks(), mode().notes.get("pulls", [])
        function, inputs = marks.hidden_from(function), marks.take_off(inputs)
        try:
            with keeping_rows_apart(), noting(pulls=pulls):
                results = torch.func.vmap(function)(*inputs)
        except RuntimeError as error:  # A loop can run more. A real fault shows again there.
            if is_from_host(error):
                raise
            before = _random_state()
            results = super().vmap(function, inputs)
            if not torch.equal(before, _random_state()):  # Unseeded Keras dropout draws from it.
                raise impure_map("draws random numbers") from None
        # A map over derivatives, such as a Jacobian, is a derivative. Any other is only a loop.
        if pulls and (weights := _weights_behind(results)) is not None:
            return marks.put_on(_let_go(results, weights))
        return marks.put_on(_released(results, []))

    def depends_on(self, tensor: Tensor, primals: Sequence[Tensor]) -> bool:
        if not torch.is_grad_enabled():  # As when a tensor is printed.
            return False
        ends = [x if x.is_leaf else x.grad_fn for x in primals]  # Held, so that their ids stay.
        ids = set(map(id, ends))
        nodes = (getattr(node, "variable", node) for node in _nodes([tensor]))
        return any(id(each) in ids for each in itertools.chain([tensor], nodes))


def _in_groups(
    run: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor], size: int
) -> list[Tensor]:
    """Unlike torch's own chunks, each group frees its graph, and leaves no small block to split the heap."""
    count, stacks = len(inputs[0]), list[Tensor]()
    for start in range(0, count, size):
        parts = run([x[start : start + size] for x in inputs])
        stacks = stacks or [y.new_empty((count, *y.shape[1:])) for y in parts]
        for stack, y in zip(stacks, parts, strict=True):
            stack[start : start + size] = y
    return stacks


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
    ctx: Any, residuals: Sequence[Tensor], cotangents: Sequence[Tensor | None]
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
        gradients = ctx.rule.backward(residuals, cotangents, ctx.needs_input_grad[1:])
    return gradients if count == 1 else [None if dx is None else dx * count for dx in gradients]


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
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        residuals, dense = ctx.saved_tensors, []
        for dy in cotangents:
            dense.append(dy.to_dense() if dy is not None and dy.is_sparse else dy)
        edits = _edits(watched := [*residuals, *dense])
        if ctx.surroundings is _PLAIN and not _any_autocast():
            gradients = ctx.rule.backward(residuals, dense, ctx.needs_input_grad[1:])
        else:
            gradients = _backward_as_in_forward(ctx, residuals, dense)
        if edits != _edits(watched):
            raise _edit_error(ctx.rule, "backward")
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
        results = TorchAutodiff.custom_vjp(rule, stacks)
        return tuple(results), (0,) * len(results)


# `Function.apply` without its Python, which would add a twentieth to a small call.
_apply_in_c = super(torch.autograd.Function, _Function).apply


@contextlib.contextmanager
def _pulling() -> Iterator[None]:
    """A GPU's backward would otherwise run on a thread of its own, outside Keras's scopes."""
    try:
        with noting(has_own_cotangents=True), torch.autograd.set_multithreading_enabled(False):
            yield
    except RuntimeError as error:
        if gap := _NO_DERIVATIVE.search(str(error)):
            raise missing_derivative("torch", gap[1]) from error
        if "does not currently support double backward" in str(error):
            raise Unsupported.of(
                "derivative",
                "torch has no second derivative or forward mode of a function under `torch.compile`. "
                "Call the uncompiled function there.",
            ) from error
        raise


def _reaches_other_leaves(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether the outputs depend on weights or on the argument of an enclosing derivative."""
    if any(not x.is_leaf for x in inputs):
        return True
    live = {view for run in _running() for view in run.views}
    if live and not live.isdisjoint(_nodes(outputs)):
        return True
    return not all(map(_is_spent, _leaves(outputs)))


def _leaves(outputs: Sequence[Tensor]) -> list[Tensor | None]:
    """The tensors at which the graph behind the outputs ends. `None` stands for an unknown end."""
    ends = [getattr(node, "variable", None) for node in _nodes(outputs) if not node.next_functions]
    return [y for y in outputs if y.requires_grad and y.is_leaf] + ends


def _is_spent(leaf: Tensor | None) -> bool:
    return hasattr(leaf, "_multigrad_is_spent")


def _weights_behind(tensors: Sequence[Tensor]) -> list[Any] | None:
    """The weights at which their graph ends, or `None` if a derivative may be wanted through it.

    That is so inside a transform, a backward pass, a layer or a training step, and if the graph has
    a leaf that is no weight, which the user has asked torch to follow.
    """
    is_in_backward = torch._C._current_graph_task_id() != -1  # Nothing public tells.
    is_inside = _running() or in_torch_func() or is_in_backward or in_layer_call()
    if is_inside or not torch.is_grad_enabled():
        return None
    ends = [x for x in _leaves(tensors) if not _is_spent(x)]
    if ends and (set(map(type, ends)) != {torch.nn.Parameter} or is_training()):
        return None
    return ends


def _let_go(results: Sequence[Tensor], weights: Sequence[Any]) -> list[Tensor]:
    detached = [y.detach() for y in results]
    return mark(detached) if weights else detached


def _nodes(outputs: Sequence[Tensor]) -> list[Any]:
    """Each node of the graph behind the outputs."""
    nodes = list({y.grad_fn for y in outputs} - {None})
    seen = {None, *nodes}
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def _recorded_vjp(
    function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
) -> tuple[list[Tensor], Pullback]:
    """Results keep their graph only if something outside can use it, or it would pile up."""
    recording = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view is a node of its own, so uses of the same tensor by closure don't count.
        inputs = [
            x.view_as(x) if recording and x.requires_grad else x.detach().requires_grad_()
            for x in primals
        ]
        run = _Running([x.grad_fn for x in inputs if x.grad_fn] if recording else [])
        with noting(vjps=(*_running(), run)):
            outputs = function(*inputs)
    if run.has_pulled:
        _refuse_single_use_backwards(outputs)
    for x in inputs:  # From here on, no graph needs to be kept for their sake.
        x._multigrad_is_spent = True
    weights = _weights_behind(outputs)

    def pull(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        seeds = [dy for dy in cotangents if dy is not None]
        if weights is not None and (others := _weights_behind(seeds)) is not None:
            with torch.no_grad():  # A graph of the backward would also defeat each checkpoint.
                return _let_go(_gradients(outputs, inputs, cotangents), weights + others)
        return _released(_gradients(outputs, inputs, cotangents), inputs)

    if weights is not None:
        return _let_go(outputs, weights), pull
    connected = recording and _reaches_other_leaves(outputs, inputs)
    return outputs if connected else [y.detach() for y in outputs], pull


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
    for run in _running():
        run.has_pulled = True
    mode().notes.get("pulls", []).append(True)
    pairs = zip(outputs, cotangents, strict=True)
    seeds = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(inputs)
    keep = torch.is_grad_enabled()
    if (nodes := mode().notes.get("nodes_to_pull")) is not None:
        nodes += _nodes([y for y, _ in seeds])
    elif seeds and inputs:
        ys, dys = zip(*seeds, strict=True)
        with _pulling(), checking_transposes():
            found = fused.grad(
                ys, inputs, dys, retain_graph=True, create_graph=keep, allow_unused=True
            )
    return [
        torch.zeros_like(x) if dx is None else dx.to_dense() if dx.is_sparse else dx.resolve_conj()
        for x, dx in zip(inputs, found, strict=True)
    ]


def _released(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Drops a graph that nothing outside could use."""
    if in_torch_func() or (torch.is_grad_enabled() and _reaches_other_leaves(results, inputs)):
        return list(results)
    return [y.detach() for y in results]


def _refuse_single_use_backwards(outputs: Sequence[Tensor]) -> None:
    """`once_differentiable` cuts the graph, and its error node then lies on no path to the inputs."""
    if any(kind.__name__ == "Error" for kind in set(map(type, _nodes(outputs)))):
        raise missing_derivative("torch", "a backward that is `once_differentiable`")


def _random_state() -> Tensor:
    device = _as_device(get_device())
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)
