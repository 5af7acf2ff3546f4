"""Nests: lists, tuples, named tuples and dicts of leaves, with `None` as an empty nest.

`keras.tree` has no hashable structure, and its rules differ between backends.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from multigrad.base.fields import Fields

# LEAF, None, or (container type, dict keys, child structures).
Structure = Any
LEAF = "*"
_NESTS = (list, tuple, dict, type(None))
_DICTS = (dict, Fields)


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    """Returns the leaves, in order, and the structure around them."""
    if not isinstance(nest, _NESTS):
        return [nest], LEAF
    leaves: list[Any] = []
    try:
        return leaves, _collect(nest, leaves)
    except RecursionError:
        raise ValueError(
            "A nest contains itself, or is too deep: Python's recursion limit allows fewer than "
            f"{sys.getrecursionlimit() // 2} levels. Pass a flat list."
        ) from None


def _collect(nest: Any, leaves: list[Any]) -> Structure:
    if nest is None:
        return None
    kind: type
    if isinstance(nest, dict):
        kind, keys = Fields if type(nest) is Fields else dict, tuple(nest)
        nest = [nest[key] for key in keys]
    else:
        kind, keys = list if isinstance(nest, list) else type(nest) if is_named(nest) else tuple, ()
    children = []
    for child in nest:
        if isinstance(child, _NESTS):
            children.append(_collect(child, leaves))
        else:
            children.append(LEAF)
            leaves.append(child)
    return kind, keys, tuple(children)


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    return leaves[0] if structure == LEAF else structure and _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    kind, keys, children = structure
    values = []
    for child in children:
        values.append(next(leaves) if child == LEAF else child and _build(child, leaves))
    if kind in _DICTS:
        return kind(zip(keys, values, strict=True))
    return kind(values) if kind in (list, tuple) else kind(*values)


def is_named(nest: Any) -> bool:
    return hasattr(nest, "_fields")


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    leaves, structure = flatten(nest)
    return unflatten(structure, [function(leaf) for leaf in leaves])


def replaced(leaves: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """Returns a copy of `leaves` with `values` at these indices."""
    copy = list(leaves)
    for index, value in zip(indices, values, strict=True):
        copy[index] = value
    return copy


def cut(leaves: Sequence[Any], *counts: int) -> list[list[Any]]:
    """Splits the leaves into lists of these lengths, followed by a list of the rest."""
    ends = [0, *itertools.accumulate(counts), len(leaves)]
    return [list(leaves[start:stop]) for start, stop in itertools.pairwise(ends)]


def paths(structure: Structure, root: str) -> list[str]:
    """Spells each leaf as the user would reach it: `params['w'][0]`."""
    if structure is None:
        return []
    if structure == LEAF:
        return [root]
    _, keys, children = structure
    steps = zip(keys or range(len(children)), children, strict=True)
    return [path for key, child in steps for path in paths(child, f"{root}[{key!r}]")]


def size(structure: Structure) -> int:
    if structure is None:
        return 0
    return 1 if structure == LEAF else sum(map(size, structure[2]))


def align(structure: Structure, nest: Any, *, lists_as_arrays: bool = False) -> list[Any] | None:
    """Returns one entry of `nest` per leaf of `structure`, or `None` if the two differ.

    Lists and tuples stand for each other, and a `None` in `nest` covers a whole branch.
    """
    if structure is None:
        return []
    if nest is None:
        return [None] * size(structure)
    if structure == LEAF:
        return (
            None
            if isinstance(nest, Mapping if lists_as_arrays else (list, tuple, Mapping))
            else [nest]
        )
    kind, keys, children = structure
    if kind in _DICTS and isinstance(nest, Mapping) and set(nest) == set(keys):
        nest = [nest[key] for key in keys]
    elif kind in _DICTS or not isinstance(nest, (list, tuple)) or len(nest) != len(children):
        return None
    entries = []
    for child, value in zip(children, nest, strict=True):
        if (part := align(child, value, lists_as_arrays=lists_as_arrays)) is None:
            return None
        entries += part
    return entries


def outline(structure: Structure, shapes: Sequence[Any]) -> str:
    """Draws a nest for an error message, with a shape in place of each leaf."""
    return repr(unflatten(structure, [_Text(f"<tensor {shape}>") for shape in shapes]))


def outline_of(nest: Any) -> str:
    def sketch(leaf: Any) -> Any:
        return _Text(f"<tensor {tuple(leaf.shape)}>") if hasattr(leaf, "shape") else leaf

    return repr(map_leaves(sketch, nest))


class _Text(str):
    __repr__ = str.__str__


def copied(nest: Any) -> Any:
    """A copy of the containers and arrays, which later edits to the original don't reach."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, nest)
