"""Refuses to turn a tensor into a Python value where `torch.jit.trace` would keep that value for good.

Sizes and constants are tensors in a trace too. Only its private graph tells them from data.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from multigrad.extend import Hook, Tensor, Unsupported, call_stack

_COMPARISONS = ("allclose", "equal", "is_nonzero")
_CONVERSIONS = ("__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist")
_SIZES = ("aten::size", "aten::numel")
_KERAS_CONTROL_FLOW = ("cond", "fori_loop", "switch", "while_loop")


class RefusingFrozenReads(torch.overrides.TorchFunctionMode):
    """A block that a trace holds faithfully, or else refuses under this label."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "take_along_dim":
            return _gather(*args, **kwargs)
        if name in _COMPARISONS + _CONVERSIONS:
            _check_read(self.label, filter(torch.is_tensor, [*args, *kwargs.values()]))
        return function(*args, **kwargs)


def _gather(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`take_along_dim` has no ONNX form in a trace. It is a `gather` that broadcasts."""
    if dim is None:
        return x.flatten()[indices.flatten()]
    wide = x + torch.zeros_like(indices.narrow(dim, 0, 1), dtype=x.dtype)
    return wide.gather(dim, indices + torch.zeros_like(x.narrow(dim, 0, 1), dtype=indices.dtype))


def _check_read(label: str, tensors: Iterator[Tensor]) -> None:
    sources = list(_ancestors(map(torch._C._get_value_trace, tensors), stop_at=_SIZES))
    if any(map(_is_input, sources)):
        raise Unsupported.of(
            "export",
            f"{label} branches or loops on its data, and an export from torch would hold only "
            "the path of one made-up input. Export it from TensorFlow.",
        )
    if any(map(_is_open_size, sources)) and _is_read_by_user():
        raise Unsupported.of(
            "export",
            f"{label} branches on a size that is unknown, or makes a Python number of it, and an export "
            "from torch would fix it at 1. Give every size in `input_signature`.",
        )


def _ancestors(values: Any, stop_at: tuple[str, ...] = ()) -> Iterator[Any]:
    pending, seen = list(values), set()
    while pending:
        if (value := pending.pop()).unique() not in seen:
            seen.add(value.unique())
            yield value
            if value.node().kind() not in stop_at:
                pending += value.node().inputs()


def _is_input(value: Any) -> bool:
    """Weights are inputs of the graph too."""
    return bool(value.node().kind() == "prim::Param")


def _is_open_size(value: Any) -> bool:
    """Keras traces with 1 for an unknown size. A first axis may be a multiple of that."""
    if value.node().kind() not in _SIZES:
        return False
    tensor, *axis = value.node().inputs()
    if axis and (number := axis[0].toIValue()) is not None:
        sizes = tensor.type().sizes()
        if number % len(sizes) and sizes[number] != 1:
            return False
    inputs = filter(_is_input, _ancestors([tensor]))
    return any(1 in each.type().sizes() and not each.requires_grad() for each in inputs)


def _is_read_by_user() -> bool:
    """Whether the user's code reads the size. Keras and multigrad read sizes without changing a result."""
    frames = (
        (each.f_globals.get("__name__", ""), each.f_code.co_name)
        for each in call_stack()
        if each.f_globals.get("__name__") != Hook.__module__
    )
    outside = itertools.dropwhile(
        lambda frame: frame[0] in (__name__, call_stack.__module__), frames
    )
    in_keras = set()
    for module, function in outside:
        package = module.partition(".")[0]
        if package == "keras":
            in_keras.add(function)
        elif package != "torch":
            is_check = in_keras and in_keras.isdisjoint(_KERAS_CONTROL_FLOW)
            return not is_check and package not in ("multigrad", __package__)
    return False
