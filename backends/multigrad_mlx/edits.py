"""Counts the edits in place of some arrays. MLX keeps no such count."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from multigrad_mlx.hooks import EDITS

_counts: dict[int, int] = {}  # By `id`.


def edits_of(tensor: Any) -> int | None:
    if not isinstance(tensor, mx.array):
        return None
    if id(tensor) not in _counts:
        _start_counting()
        _counts[id(tensor)] = 0
        weakref.finalize(tensor, _counts.pop, id(tensor), None)
    return _counts[id(tensor)]


@functools.cache
def _start_counting() -> None:
    EDITS.always(_count)


def _count(edit: Callable[..., Any], array: mx.array, *args: Any) -> Any:
    if id(array) in _counts:
        _counts[id(array)] += 1
    return edit(array, *args)
