"""Reverse mode: `vjp`, and the gradients built on it."""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import mask_of, set_mask
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import is_float
from multigrad.transforms.arguments import (
    Argnums,
    cotangents_for,
    positions_of,
    real_tensors,
    require_floats,
    require_function,
    uncompiled,
)
from multigrad.transforms.watch import Watch


@uncompiled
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
    inputs = real_tensors(leaves, structure, "args")
    varied = [index for index, tensor in enumerate(inputs) if is_float(ops.dtype(tensor))]
    structures = []

    def flat(*primals: Tensor) -> list[Tensor]:
        tensors = nests.replaced(inputs, varied, primals)
        for primal, index in zip(primals, varied, strict=True):
            if (mask := mask_of(inputs[index])) is not None:
                set_mask(primal, mask)
        watch = Watch(primals, [leaves[index] for index in varied])
        results, result_structure = nests.flatten(watch.run(f, nests.unflatten(structure, tensors)))
        structures.append(result_structure)
        return real_tensors(results, result_structure, "output")

    outputs, pullback = plugin().vjp(flat, [inputs[index] for index in varied])
    output_structure = structures[0]

    @uncompiled
    def pull(cotangent: Any) -> tuple[Any, ...]:
        pulled = pullback(cotangents_for(cotangent, outputs, output_structure))
        return nests.unflatten(structure, nests.replaced([None] * len(leaves), varied, pulled))

    return nests.unflatten(output_structure, outputs), pull


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns `(f(...), gradient)`."""
    require_function(f)

    @uncompiled
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, pull = vjp_by_argnums(f, argnums, args, kwargs)
        if has_aux and not (isinstance(value, (list, tuple)) and len(value) == 2):
            raise TypeError("With `has_aux=True`, the function must return a pair (output, aux).")
        output = value[0] if has_aux else value
        require_floats(output, "output")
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

    @uncompiled
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def vjp_by_argnums(
    f: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Callable[[Any], Any]]:
    """`vjp` by the arguments in `argnums`. The others reach `f` untouched."""
    positions = positions_of(argnums, len(args))

    def of_chosen(*chosen: Any) -> Any:
        for position, value in zip(positions, chosen, strict=True):
            require_floats(value, f"argument {position}")
        return f(*nests.replaced(args, positions, chosen), **kwargs)

    value, pull = vjp(of_chosen, *[args[position] for position in positions])
    return value, (lambda cotangent: pull(cotangent)[0]) if isinstance(argnums, int) else pull
