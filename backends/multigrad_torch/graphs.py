"""Looks into autograd's graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from multigrad.extend import Tensor, missing_derivative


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


def is_differentiated(leaf: Tensor) -> bool:
    """Whether someone wants a gradient by this leaf. Code may also make leaves for its own use."""
    return isinstance(leaf, torch.nn.Parameter) or hasattr(leaf, "_multigrad_is_input")


def refuse_single_use_backwards(outputs: Sequence[Tensor]) -> None:
    """`once_differentiable` cuts the graph, and its error node then lies on no path to the inputs."""
    if any(kind.__name__ == "Error" for kind in set(map(type, nodes_behind(outputs)))):
        raise missing_derivative("torch", "a backward that is `once_differentiable`")
