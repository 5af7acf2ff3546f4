"""The form of a loop's carry and of its outputs, which each step must keep."""

import numbers
import operator
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import mask_of, set_masks
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor, Tensors
from multigrad.engine.tensors import (
    cast,
    dtype_of,
    is_differentiable,
    is_tensor,
    may_equal,
    with_shape,
)
from multigrad.transforms.signatures import each_as_tensor

_kind_of = operator.attrgetter("__class__", "shape", "dtype")


class FixedForm:
    """The structure, shapes and dtypes of a nest, and which of its tensors have a Keras mask.

    Args:
        nest: The first value, which fixes the form.
        name: What errors call the nest.
        changes: The start of the error message for a value of another form.
        remedy: The end of that message.

    Attributes:
        first: The tensors of the first value, and then their masks.
    """

    def __init__(self, nest: Any, name: str, changes: str, remedy: str) -> None:
        leaves, self.structure = nests.flatten(nest)
        self.paths, self.changes, self.remedy = nests.paths(self.structure, name), changes, remedy
        self.name, self.count = name, len(leaves)
        self.masked = [index for index, leaf in enumerate(leaves) if mask_of(leaf) is not None]
        self.first = each_as_tensor(leaves, self.paths.__getitem__)
        self.first += [mask_of(leaves[index]) for index in self.masked]
        self._kinds: object = None  # Of leaves that have passed the checks as they were.

    def nest_of(self, tensors: Tensors) -> Any:
        if self.masked:
            set_masks([tensors[index] for index in self.masked], tensors[self.count :])
        return nests.unflatten(self.structure, tensors)

    def tensors_of(self, nest: Any) -> list[Tensor]:
        """The inverse of `nest_of`, for a value that must have this form."""
        try:  # An eager loop comes here twice in each step.
            if self.structure is nests.LEAF and [_kind_of(nest)] == self._kinds:
                return [nest]
            leaves, structure = nests.flatten(nest)
            if structure == self.structure and list(map(_kind_of, leaves)) == self._kinds:
                return leaves
        except AttributeError:
            leaves = nests.flatten(nest)[0]
        aligned = nests.align(self.structure, nest)
        if aligned is None or len(leaves) != self.count:
            first = nests.outline(self.structure, [tuple(x.shape) for x in self.first])
            raise self._error(f"the structure of {self.name}", first, nests.outline_of(nest))
        tensors = [self._checked(index, leaf) for index, leaf in enumerate(aligned)]
        if not self.masked and all(a is b for a, b in zip(tensors, leaves, strict=True)):
            self._kinds = list(map(_kind_of, leaves))
        return tensors + [mask_of(aligned[index]) for index in self.masked]

    def _checked(self, index: int, leaf: Any) -> Tensor:
        old, path = self.first[index], self.paths[index]
        if (has_mask := mask_of(leaf) is not None) != (index in self.masked):
            states = ("none", "one") if has_mask else ("one", "none")
            raise self._error(f"the Keras mask of {path}", *states)
        if isinstance(leaf, numbers.Real) and is_differentiable(dtype_of(old)):
            leaf = cast(leaf, dtype_of(old))
        (new,) = each_as_tensor([leaf], lambda _: path) if not is_tensor(leaf) else [leaf]
        new = plugin().as_tensor(new)
        if dtype_of(new) != dtype_of(old):
            raise self._error(f"the dtype of {path}", dtype_of(old), dtype_of(new))
        error = self._error(f"the shape of {path}", tuple(old.shape), tuple(new.shape))
        if not may_equal(new.shape, old.shape):
            raise error
        is_open = None in (*old.shape, *new.shape)
        return with_shape(new, ops.shape(old), str(error)) if is_open else new

    def _error(self, what: str, old: Any, new: Any) -> ValueError:
        return ValueError(f"{self.changes} {what} from {old} to {new}. {self.remedy}")
