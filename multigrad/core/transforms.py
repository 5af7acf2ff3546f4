"""Derivatives of any function or model, by JAX's conventions, on any engine."""

import functools
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.core import nests
from multigrad.core.contract import Tensor
from multigrad.core.discovery import plugin
from multigrad.core.gradients import may_equal
from multigrad.core.tensors import as_tensors, cast, is_float

Argnums = int | Sequence[int]
Function = typing.TypeVar("Function", bound=Callable[..., Any])


def _uncompiled(function: Function) -> Function:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return plugin().run_uncompiled(function, *args, **kwargs)

    return typing.cast(Function, wrapper)


@_uncompiled
def vjp(f: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Returns `f(*args)` and `pull`, which maps a cotangent to one gradient per argument.

    The cotangent is shaped like the output, with `None` for zeros. Integer and boolean arguments
    get `None`. `pull` can be called many times, and differentiated.

    Example:
        >>> y, pull = mg.vjp(ops.square, 3.0)
        >>> float(y), float(pull(0.5)[0])
        (9.0, 3.0)
    """
    leaves, structure = nests.flatten(args)
    inputs = _numeric(leaves, structure, "args")
    varied = [index for index, tensor in enumerate(inputs) if is_float(ops.dtype(tensor))]
    structures = []

    def flat(*primals: Tensor) -> list[Tensor]:
        given = dict(zip(varied, primals, strict=True))
        tensors = [given.get(index, tensor) for index, tensor in enumerate(inputs)]
        results, result_structure = nests.flatten(f(*nests.unflatten(structure, tensors)))
        structures.append(result_structure)
        return _numeric(results, result_structure, "output")

    outputs, pullback = plugin().vjp(flat, [inputs[index] for index in varied])
    output_structure = structures[0]

    @_uncompiled
    def pull(cotangent: Any) -> tuple[Any, ...]:
        pulled = pullback(_cotangents(cotangent, outputs, output_structure))
        gradients = dict(zip(varied, pulled, strict=True))
        return nests.unflatten(structure, [gradients.get(index) for index in range(len(leaves))])

    return nests.unflatten(output_structure, outputs), pull


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns `(f(...), gradient)`."""
    _require_function(f)

    @_uncompiled
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, pull = _linearize(f, argnums, args, kwargs)
        if has_aux and not (isinstance(value, (list, tuple)) and len(value) == 2):
            raise TypeError("With `has_aux=True`, the function must return a pair (output, aux).")
        output = value[0] if has_aux else value
        _require_floats(output, "output")
        ones = nests.map_leaves(ops.ones_like, output)
        return value, pull((ones, None) if has_aux else ones)

    return value_and_gradient


def grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns the function that gives the gradient of the sum of `f`'s output.

    Args:
        f: Any function of tensors, such as an op, a layer or a model.
        argnums: The position of the argument to differentiate by, or a tuple of positions, which
            gives a tuple of gradients.
        has_aux: If true, `f` returns `(output, aux)` and the result is `(gradient, aux)`.

    Example:
        >>> float(mg.grad(mg.grad(lambda x: x**3))(1.5))
        9.0
    """
    both = value_and_grad(f, argnums, has_aux=has_aux)

    @_uncompiled
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def jacobian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """Returns the function that gives the Jacobian of `f`, shaped `output.shape + input.shape`.

    With nests, the result is shaped like the output and holds a copy of the input's nest at each
    leaf. It costs one backward pass per output entry.
    """
    _require_function(f)

    @_uncompiled
    def jacobian_of_f(*args: Any, **kwargs: Any) -> Any:
        value, pull = _linearize(f, argnums, args, kwargs)
        _require_floats(value, "output")
        outputs, structure = nests.flatten(value)

        def block(index: int) -> Any:
            def pull_one(cotangent: Tensor) -> Any:
                others = range(len(outputs))
                cotangents = [cotangent if other == index else None for other in others]
                return pull(nests.unflatten(structure, cotangents))

            return _stack_rows(pull_one, outputs[index])

        return nests.unflatten(structure, [block(index) for index in range(len(outputs))])

    return jacobian_of_f


def _stack_rows(pull: Callable[[Tensor], Any], output: Tensor) -> Any:
    sizes, count = ops.shape(output), ops.size(output)
    if None not in output.shape:
        count = math.prod(sizes)
        if count == 0:
            empty = pull(ops.zeros_like(output))
            return nests.map_leaves(lambda x: ops.zeros((*sizes, *ops.shape(x)), x.dtype), empty)
    basis = ops.reshape(ops.eye(count, dtype=ops.dtype(output)), (count, *sizes))
    structures = []

    def row(cotangent: Tensor) -> list[Tensor]:
        leaves, structure = nests.flatten(pull(cotangent))
        structures.append(structure)
        return leaves

    stacks = plugin().map_rows(row, basis)
    blocks = [ops.reshape(stack, (*sizes, *ops.shape(stack)[1:])) for stack in stacks]
    return nests.unflatten(structures[0], blocks)


def _linearize(
    f: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Callable[[Any], Any]]:
    """`vjp` by the arguments in `argnums`. The others reach `f` untouched."""
    asked = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [index % len(args) for index in asked if -len(args) <= index < len(args)]
    if len(set(positions)) != len(asked):
        raise ValueError(
            f"`argnums={argnums}` must pick distinct positional arguments, and the function was "
            f"called with {len(args)}."
        )

    def of_chosen(*chosen: Any) -> Any:
        given = dict(zip(positions, chosen, strict=True))
        for position, value in given.items():
            _require_floats(value, f"argument {position}")
        return f(*[given.get(index, arg) for index, arg in enumerate(args)], **kwargs)

    value, pull = vjp(of_chosen, *[args[position] for position in positions])
    return value, (lambda cotangent: pull(cotangent)[0]) if isinstance(argnums, int) else pull


def _numeric(leaves: Sequence[Any], structure: nests.Structure, root: str) -> list[Tensor]:
    def describe(index: int) -> str:
        return f"In a multigrad transform, {nests.paths(structure, root)[index]}"

    if any(isinstance(leaf, keras.KerasTensor) for leaf in leaves):
        raise TypeError(
            "A multigrad transform got a symbolic KerasTensor. Call it inside a layer's `call`."
        )
    tensors = as_tensors(leaves, describe)
    for index, tensor in enumerate(tensors):
        if ops.dtype(tensor).startswith("complex"):
            raise TypeError(
                f"{describe(index)} is complex, and the engines disagree on whether complex "
                "gradients are conjugated. Use real and imaginary parts."
            )
    return tensors


def _require_floats(nest: Any, root: str) -> None:
    leaves, structure = nests.flatten(nest)
    if not leaves:
        raise TypeError(f"A derivative needs floats, but {root} is {nest!r}.")
    for leaf, path in zip(leaves, nests.paths(structure, root), strict=True):
        if not is_float(dtype := ops.dtype(leaf)):
            raise TypeError(f"A derivative needs floats, but {path} is {dtype}. Cast it first.")


def _cotangents(
    cotangent: Any, outputs: Sequence[Tensor], structure: nests.Structure
) -> list[Tensor | None]:
    entries = nests.align(structure, cotangent)
    shapes = [tuple(output.shape) for output in outputs]
    if entries is None or not all(
        entry is None or may_equal(getattr(entry, "shape", ()), shape)
        for entry, shape in zip(entries, shapes, strict=True)
    ):
        raise ValueError(
            f"`pull` got the cotangent {nests.outline_of(cotangent)}, which must be shaped like "
            f"the output, {nests.outline(structure, shapes)}."
        )
    return [
        None if entry is None else cast(entry, ops.dtype(output))
        for entry, output in zip(entries, outputs, strict=True)
    ]


def _require_function(f: Any) -> None:
    if not callable(f):
        raise TypeError(f"A transform takes a function, not {f!r:.60}. Write `grad(f)(x)`.")
