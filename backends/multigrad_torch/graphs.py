"""Looks into autograd's graphs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from multigrad.extend import Refusal, RefusedValue, Tensor, missing_derivative

# torch has no public way to ask whether `vmap`, `jvp` or another `torch.func` transform is running.
in_torch_func = torch._C._are_functorch_transforms_active


def in_function() -> bool:
    """Whether the forward of an `autograd.Function` is running, for which torch turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def nodes_behind(outputs: Sequence[Tensor], until: Sequence[Tensor] = ()) -> list[Any]:
    """Each node of the graph behind the outputs, as far as those tensors."""
    seen = {None, *(x.grad_fn for x in until)}
    nodes = list({y.grad_fn for y in outputs} - seen)
    seen.update(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def leaves_behind(outputs: Sequence[Tensor], until: Sequence[Tensor] = ()) -> list[Tensor]:
    return [node.variable for node in nodes_behind(outputs, until) if hasattr(node, "variable")]


def new_input(x: Tensor) -> Tensor:
    """A leaf with these values, by which multigrad will differentiate."""
    leaf = x.detach().requires_grad_()
    leaf._multigrad_is_input = True
    return leaf


def refuse_escapes(leaves: Iterable[Tensor | None]) -> None:
    """Refuses a graph that ends in foreign code's own leaves, where its gradient would be lost."""
    if any(getattr(x, "_multigrad_is_private", False) for x in leaves):
        raise escape_error()


def escape_error() -> Refusal:
    return RefusedValue.of(
        "closure",
        "A gradient goes through a tensor that a TorchLayer left in an attribute or gave to a hook. "
        "Only results carry gradients out of foreign code, so return it.",
    )


def is_differentiated(leaf: Tensor) -> bool:
    """Whether someone wants a gradient by this leaf. Code may also make leaves for its own use."""
    return isinstance(leaf, torch.nn.Parameter) or hasattr(leaf, "_multigrad_is_input")


def refuse_single_use_backwards(outputs: Sequence[Tensor]) -> None:
    """`once_differentiable` cuts the graph, and its error node then lies on no path to the inputs."""
    if any(kind.__name__ == "Error" for kind in set(map(type, nodes_behind(outputs)))):
        raise missing_derivative("torch", "a backward that is `once_differentiable`")
