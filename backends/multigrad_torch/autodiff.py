"""Differentiates by `torch.autograd.grad`, and maps by `torch.vmap`."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from multigrad.extend import (
    Plugin,
    Pullback,
    Tensor,
    Unsupported,
    impure_map,
    in_layer_call,
    is_from_host,
    missing_derivative,
    mode,
    noting,
)

from multigrad_torch import fused, programs
from multigrad_torch.custom_gradients import (
    checking_transposes,
    keeping_rows_apart,
    recording_closures,
)
from multigrad_torch.exports import refuse_tracer
from multigrad_torch.functions import custom_vjp, get_device
from multigrad_torch.graphs import (
    in_function,
    in_torch_func,
    new_input,
    nodes_behind,
    refuse_escapes,
    refuse_single_use_backwards,
)
from multigrad_torch.keras_grad import differentiable_keras_grad
from multigrad_torch.kernels import twice_differentiable
from multigrad_torch.pullbacks import Graph
from multigrad_torch.released import Marks, is_training, mark

_NO_DERIVATIVE = re.compile(r"derivative for (\S+) is not implemented")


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
    custom_vjp = staticmethod(custom_vjp)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        if torch.is_inference_mode_enabled():
            raise RuntimeError(
                "multigrad's transforms can't differentiate under `torch.inference_mode()`. "
                "Use `torch.no_grad()`."
            )
        refuse_tracer("A derivative inside the model")  # Autograd's sizes would become constants.
        is_nested = mode().forward_mode_errors or mode().watches
        with (
            twice_differentiable() if is_nested else contextlib.nullcontext(),
            recording_closures(),
            differentiable_keras_grad(),
        ):
            vjp = _functional_vjp if in_torch_func() else _recorded_vjp
            outputs, pull = vjp((marks := Marks()).hidden_from(function), marks.take_off(primals))
        return marks.put_on(outputs), functools.partial(marks.around, pull)

    def entries_in_pull(self, pull: Callable[[Tensor], Sequence[Tensor]], cotangent: Tensor) -> int:
        """Adds up the sizes in autograd's graph, which knows each shape without running."""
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
        # A loop can run more, such as code under `torch.compile`. A real fault shows again there.
        except (RuntimeError, AssertionError) as error:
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
        nodes = (getattr(node, "variable", node) for node in nodes_behind([tensor]))
        return any(id(each) in ids for each in itertools.chain([tensor], nodes))


def _in_groups(
    run: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor], size: int
) -> list[Tensor]:
    """Maps `size` rows at a time. Unlike torch's chunks, this frees each graph and fragments no memory."""
    count, stacks = len(inputs[0]), list[Tensor]()
    for start in range(0, count, size):
        parts = run([x[start : start + size] for x in inputs])
        stacks = stacks or [y.new_empty((count, *y.shape[1:])) for y in parts]
        for stack, y in zip(stacks, parts, strict=True):
            stack[start : start + size] = y
    return stacks


@contextlib.contextmanager
def _pulling() -> Iterator[None]:
    """A block around a backward pass that keeps it on this thread, and names missing derivatives.

    A GPU's backward would otherwise run on a thread of its own, outside Keras's scopes.
    """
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
    # A checkpoint's second run must record what its first did, when those were still wanted.
    if any(not x.is_leaf for x in inputs) or _in_checkpoint():
        return True
    live = {view for run in _running() for view in run.views}
    if live and not live.isdisjoint(nodes_behind(outputs)):
        return True
    return not all(map(_is_spent, _leaves(outputs)))


def _in_checkpoint() -> bool:
    """An op's forward does not count, as it gets tensors with no graph in both runs."""
    return "own_checkpoint" in mode().notes and not in_function()


def _leaves(outputs: Sequence[Tensor]) -> list[Tensor | None]:
    """The tensors at which the graph behind the outputs ends. `None` stands for an unknown end."""
    ends = [
        getattr(node, "variable", None) for node in nodes_behind(outputs) if not node.next_functions
    ]
    return [y for y in outputs if y.requires_grad and y.is_leaf] + ends


def _is_spent(leaf: Tensor | None) -> bool:
    return hasattr(leaf, "_multigrad_is_spent")


def _weights_behind(tensors: Sequence[Tensor]) -> list[Any] | None:
    """The weights at which their graph ends, or `None` if a derivative may be wanted through it.

    That is so inside a transform, a backward pass, a checkpoint, a layer or a training step, and if
    the graph has a leaf that is no weight, which the user has asked torch to follow.
    """
    is_in_backward = torch._C._current_graph_task_id() != -1  # Nothing public tells.
    is_inside = _running() or in_torch_func() or is_in_backward or in_layer_call()
    if is_inside or _in_checkpoint() or not torch.is_grad_enabled():
        return None
    ends = [x for x in _leaves(tensors) if not _is_spent(x)]
    if ends and (set(map(type, ends)) != {torch.nn.Parameter} or is_training()):
        return None
    return ends


def _let_go(results: Sequence[Tensor], weights: Sequence[Any]) -> list[Tensor]:
    detached = [y.detach() for y in results]
    return mark(detached) if weights else detached


def _recorded_vjp(
    function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
) -> tuple[list[Tensor], Pullback]:
    """`vjp` by plain autograd. Results keep their graph only if something outside can use it."""
    recording = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view is a node of its own, so uses of the same tensor by closure don't count.
        inputs = [x.view_as(x) if recording and x.requires_grad else new_input(x) for x in primals]
        run = _Running([x.grad_fn for x in inputs if x.grad_fn] if recording else [])
        with noting(vjps=(*_running(), run)):
            outputs = function(*inputs)
    if Graph.have_run:
        refuse_escapes(_leaves(outputs))
    if run.has_pulled:
        refuse_single_use_backwards(outputs)
    for x in inputs:  # From here on, no graph needs to be kept for their sake.
        x._multigrad_is_spent = True
    weights = _weights_behind(outputs)

    def pull(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        seeds = [dy for dy in cotangents if dy is not None]
        if weights is not None and (others := _weights_behind(seeds)) is not None:
            with torch.no_grad():  # A graph of the backward would also defeat each checkpoint.
                return _let_go(_gradients(outputs, inputs, cotangents), weights + others)
        gradients = _gradients(outputs, inputs, cotangents)
        # Forward mode's own pull. Its gradients are about to be differentiated by those seeds.
        return gradients if mode().pull.is_transposing else _released(gradients, inputs)

    if weights is not None:
        return _let_go(outputs, weights), pull
    connected = recording and _reaches_other_leaves(outputs, inputs)
    return outputs if connected else [y.detach() for y in outputs], pull


def _functional_vjp(
    function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
) -> tuple[list[Tensor], Pullback]:
    """`vjp` under `torch.func`. It uses only the graph, as torch's pullback would pull zeros too."""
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
        nodes += nodes_behind([y for y, _ in seeds])
    elif seeds and inputs:
        ys, dys = zip(*seeds, strict=True)
        with _pulling(), checking_transposes():
            found = fused.grad(ys, inputs, dys, create_graph=keep)
    return [
        torch.zeros_like(x) if dx is None else dx.to_dense() if dx.is_sparse else dx.resolve_conj()
        for x, dx in zip(inputs, found, strict=True)
    ]


def _released(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Drops a graph that nothing outside could use."""
    if in_torch_func() or (torch.is_grad_enabled() and _reaches_other_leaves(results, inputs)):
        return list(results)
    return [y.detach() for y in results]


def _random_state() -> Tensor:
    device = torch.device(get_device())
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)
