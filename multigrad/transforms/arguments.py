"""What the transforms share: conversions and checks of their arguments and results."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedType
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    are_tensors,
    as_tensors,
    cast_derivative,
    dtype_of,
    is_complex,
    is_differentiable,
    may_equal,
    refuse_narrowed_float64,
    require_complex_support,
)

Argnums = int | Sequence[int]
Function = typing.TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Decorator that hides a transform from `torch.compile`, whose graphs have no second derivative."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return run_as_written(function, *args, **kwargs)

    return typing.cast(Function, wrapper)


def require_function(f: Any) -> None:
    if not callable(f):
        raise TypeError(f"A transform takes a function, not {f!r:.60}. Write `grad(f)(x)`.")


def tensors_of(leaves: Sequence[Any], structure: nests.Structure, root: str) -> list[Tensor]:
    return tensors_at(leaves, lambda index: nests.paths(structure, root)[index])


def tensors_at(leaves: Sequence[Any], path_of: Callable[[int], str]) -> list[Tensor]:
    def describe(index: int) -> str:
        return f"In a multigrad transform, {path_of(index)}"

    if not are_tensors(leaves):
        if any(isinstance(leaf, keras.KerasTensor) for leaf in leaves):
            raise TypeError(
                "A multigrad transform got a symbolic KerasTensor. Call it inside a layer's `call`."
            )
        leaves = as_tensors(leaves, describe)
    refuse_narrowed_float64()
    if not plugin().differentiates_complex:
        for index, tensor in enumerate(leaves):
            require_complex_support(dtype_of(tensor), describe(index))
    return list(leaves)


def require_floats(nest: Any, root: str, refuses_complex: str = "") -> None:
    """Raises unless all leaves are floats or complex. With `refuses_complex`, a reason, only floats pass."""
    leaves, structure = nests.flatten(nest)
    if not leaves:
        raise TypeError(f"A derivative needs floats, but {root} is {nest!r}.")
    for index, leaf in enumerate(leaves):
        dtype = dtype_of(leaf) if hasattr(leaf, "dtype") else ops.dtype(leaf)
        if not is_differentiable(dtype):
            path = nests.paths(structure, root)[index]
            raise TypeError(f"A derivative needs floats, but {path} is {dtype}. Cast it first.")
        if refuses_complex and is_complex(dtype):
            path = nests.paths(structure, root)[index]
            raise RefusedType.of("derivative", f"{refuses_complex}, but {path} is {dtype}.")


def cotangents_for(
    cotangent: Any, outputs: Sequence[Tensor], structure: nests.Structure
) -> list[Tensor | None]:
    entries = nests.align(structure, cotangent)
    if entries is None or not all(map(_has_shape_of, entries, outputs)):
        shapes = [tuple(output.shape) for output in outputs]
        raise ValueError(
            f"`pull` got the cotangent {nests.outline_of(cotangent)}, which must be shaped like "
            f"the output, {nests.outline(structure, shapes)}."
        )
    return [
        None if entry is None else cast_derivative(entry, dtype_of(output))
        for entry, output in zip(entries, outputs, strict=True)
    ]


def _has_shape_of(entry: Any, output: Tensor) -> bool:
    return entry is None or may_equal(getattr(entry, "shape", ()), output.shape)


def positions_of(argnums: Argnums, count: int) -> list[int]:
    """Where `argnums` point among `count` positional arguments."""
    asked = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [index % count for index in asked if -count <= index < count]
    if len(set(positions)) != len(asked):
        raise ValueError(
            f"`argnums={argnums}` must pick distinct positional arguments, and the function was "
            f"called with {count}."
        )
    return positions


def require_one_of(argnums: Argnums, wrt: Any) -> None:
    if wrt is not None and argnums != 0:
        raise ValueError(f"Pass `wrt` or `argnums`, not both. Got `argnums={argnums}`.")


def differentiated_part(value: Any, has_aux: bool) -> Any:
    """The part of what a function returned that is to be differentiated."""
    if has_aux and not (isinstance(value, (list, tuple)) and len(value) == 2):
        raise TypeError("With `has_aux=True`, the function must return a pair (output, aux).")
    return value[0] if has_aux else value


def without_aux(pull: Callable[[Any], Any], has_aux: bool) -> Callable[[Any], Any]:
    """Adapts a pullback of `(output, aux)` to take the cotangent of the output alone."""
    return (lambda cotangent: pull((cotangent, None))) if has_aux else pull
