"""Splits a nest into the tensors that an engine traces, and all the rest, which is static."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedType
from multigrad.base.keras_internals import mask_of, set_mask
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor, Tensors
from multigrad.engine.tensors import is_tensor
from multigrad.transforms.arguments import tensors_at

_CONSTANTS = (numbers.Number, str, bytes, np.ndarray, np.generic)


class Signature(NamedTuple):
    """A nest without its tensors.

    Attributes:
        leaves: The static leaves, with `None` in place of each tensor.
        traced: The indices of the tensors among the leaves.
        masked: The indices of those that have a Keras mask. In a flat list, the masks follow the tensors.
    """

    structure: nests.Structure
    leaves: tuple[Any, ...]
    traced: tuple[int, ...]
    masked: tuple[int, ...]

    @classmethod
    def split(cls, nest: Any, is_traced: Callable[[Any], bool]) -> tuple["Signature", list[Any]]:
        leaves, structure = nests.flatten(nest)
        tensors, traced, masks, masked = [], [], [], []
        for index, leaf in enumerate(leaves):
            if is_traced(leaf):
                tensors.append(leaf)
                traced.append(index)
                leaves[index] = None
                if (mask := mask_of(leaf)) is not None:
                    masks.append(mask)
                    masked.append(index)
        return cls(structure, tuple(leaves), tuple(traced), tuple(masked)), tensors + masks

    def join(self, tensors: Tensors) -> Any:
        leaves = list(self.leaves)
        for index, tensor in zip(self.traced, tensors, strict=False):
            leaves[index] = tensor
        for position, index in enumerate(self.masked, len(self.traced)):
            set_mask(leaves[index], tensors[position])
        return nests.unflatten(self.structure, leaves)


def split_results(result: Any, label: str) -> tuple[Signature, list[Tensor]]:
    """Splits a function's result into a signature and tensors.

    A variable gives its value. Any other object that could hide a tensor is refused.
    """
    signature, tensors = Signature.split(result, is_tensor)
    for index, leaf in enumerate(signature.leaves):
        if leaf is not None and not isinstance(leaf, _CONSTANTS):
            raise RefusedType.of(
                "compile",
                f"{label} returns {leaf!r:.60} as {nests.paths(signature.structure, 'result')[index]}, "
                "which can't leave a trace. Return tensors and numbers, in lists, tuples and dicts.",
            )
    return signature, list(map(plugin().as_tensor, tensors))


def is_plain_tensor(leaf: Any) -> bool:
    return ops.is_tensor(leaf) and not isinstance(leaf, keras.Variable)


def each_as_tensor(leaves: Sequence[Any], path_of: Callable[[int], str]) -> list[Tensor]:
    """Converts each leaf by itself, so that its dtype doesn't depend on the others."""

    def convert(index: int, leaf: Any) -> Tensor:
        if isinstance(leaf, (np.ndarray, np.generic)):
            leaf = narrowed(leaf)
        (tensor,) = tensors_at([leaf], lambda _: path_of(index))
        return ops.convert_to_tensor(tensor) if isinstance(tensor, np.ndarray) else tensor

    return [convert(index, leaf) for index, leaf in enumerate(leaves)]


def narrowed(array: Any) -> Any:
    """Narrows a 64-bit array unless `floatx` is float64. Keras would keep 64 bits on TensorFlow alone."""
    if array.itemsize < 8 or keras.config.floatx() == "float64":
        return array
    if array.dtype == np.float64:
        return array.astype(np.float32)
    if array.dtype == np.complex128:
        return array.astype(np.complex64)
    fits = array.dtype == np.int64 and np.array_equal(narrow := array.astype(np.int32), array)
    return narrow if fits else array


def name_of(f: Callable[..., Any]) -> str:
    if isinstance(f, functools.partial):
        return name_of(f.func)
    return str(getattr(f, "__name__", None) or getattr(f, "name", type(f).__name__))
