"""Tensors on which `x += y` rebinds `x`, as it does on the other engines."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from multigrad.extend import Tensor, called_by_engine_code, mode

from multigrad_torch.hooks import AUGMENTED_ASSIGNMENTS


def immutable(tensor: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.alias_copy(tensor)  # `Rebinding` knows this copy by its operator.
    if AUGMENTED_ASSIGNMENTS.name in mode().handlers and not torch.compiler.is_compiling():
        return tensor
    return tensor.clone() if torch.compiler.is_compiling() else tensor.as_subclass(_Immutable)


def rebinding_all() -> AbstractContextManager[None]:
    """A block in which `x += y` rebinds every tensor in the user's code, including views and closures."""
    is_open = AUGMENTED_ASSIGNMENTS.name in mode().handlers
    return nullcontext() if is_open else AUGMENTED_ASSIGNMENTS.by(_rebind)


def _rebind(in_place: Callable[..., Tensor], x: Tensor, y: Any) -> Tensor:
    is_meant = isinstance(x, torch.nn.Parameter) or called_by_engine_code(__name__)
    return in_place(x, y) if is_meant else _OUT_OF_PLACE[in_place.__name__](x, y)


class _Immutable(torch.Tensor):
    """A tensor on which `+=` and the like make a new one. Results are plain tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__


class Rebinding(torch.overrides.TorchFunctionMode):
    """Makes `+=` rebind under Dynamo, which ignores a subclass's operators but honours this slower hook."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "alias_copy":
            self.tensors.append(copy := args[0].clone())
            return copy
        if name in _OUT_OF_PLACE and not kwargs and any(args[0] is x for x in self.tensors):
            return _OUT_OF_PLACE[name](*args)
        return function(*args, **(kwargs or {}))


# Each operator's name in Python, and that of the method that torch turns its in-place form into.
_OPERATORS = {
    "add": "add_", "sub": "sub_", "mul": "mul_", "truediv": "div_", "floordiv": "floor_divide_",
    "mod": "remainder_", "pow": "pow_", "and": "bitwise_and_", "or": "bitwise_or_",
    "xor": "bitwise_xor_", "lshift": "bitwise_left_shift_", "rshift": "bitwise_right_shift_",
}  # fmt: skip
_OUT_OF_PLACE = {"__idiv__": operator.truediv}  # What `/=` is called.
for _name, _method in _OPERATORS.items():
    AUGMENTED_ASSIGNMENTS.add((torch.Tensor, f"__i{_name}__"))
    setattr(_Immutable, f"__i{_name}__", getattr(torch.Tensor, f"__{_name}__"))
    for _in_place in (f"__i{_name}__", _method):
        _OUT_OF_PLACE[_in_place] = getattr(operator, f"__{_name}__")
