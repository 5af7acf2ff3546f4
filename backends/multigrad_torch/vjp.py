"""A pullback that nests, and returns a graph only when something outside can use it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from multigrad.extend import Pullback, Tensor

from multigrad_torch.custom_vjp import in_transform
from multigrad_torch.replicas import replicas


def vjp(
    function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
) -> tuple[list[Tensor], Pullback]:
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
