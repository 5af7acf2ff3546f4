"""Checks what a backward returned, and fits each gradient to its input."""

import re
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import is_building
from multigrad.core.declaration import Declaration
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    Shape,
    Spec,
    cast_derivative,
    has_unknown,
    is_differentiable,
    may_equal,
)


def input_paths(declaration: Declaration, structure: nests.Structure) -> list[str]:
    pairs = zip(declaration.inputs, structure[2], strict=True)
    return [path for name, child in pairs for path in nests.paths(child, name)]


def check_gradients(
    returned: Any,
    declaration: Declaration,
    structure: nests.Structure,
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
) -> list[Tensor | None]:
    """Returns one gradient per input leaf, with that leaf's shape and dtype, or `None`."""
    gradients = one_per_leaf(returned, declaration, structure, [spec.shape for spec in inputs])
    for index, (gradient, spec) in enumerate(zip(gradients, inputs, strict=True)):
        if gradient is None or not is_differentiable(spec.dtype):
            gradients[index] = None
            continue
        if not hasattr(gradient, "shape") and not isinstance(gradient, (int, float, complex)):
            raise TypeError(
                f"The backward of op {declaration.name!r} returned {gradient!r:.60} for "
                f"{input_paths(declaration, structure)[index]!r}. Return a tensor or None."
            )
        shape = tuple(getattr(gradient, "shape", ()))
        if shape != spec.shape or has_unknown(shape):
            path = input_paths(declaration, structure)[index]
            gradient = _fit(gradient, shape, spec, inputs, outputs, declaration.name, path)
        gradients[index] = cast_derivative(gradient, spec.dtype)
    return gradients


def one_per_leaf(
    returned: Any,
    declaration: Declaration,
    structure: nests.Structure,
    shapes: Sequence[Shape],
    on_host: bool = False,
) -> list[Any]:
    names = declaration.inputs
    if len(names) == 1:
        returned = [returned]
    elif not isinstance(returned, (list, tuple)) or len(returned) != len(names):
        count = len(returned) if isinstance(returned, (list, tuple)) else 1
        raise ValueError(
            f"The backward of op {declaration.name!r} returned {count} value(s) for the "
            f"{len(names)} inputs ({', '.join(names)}). Return a tuple with one gradient per "
            "input, using None for zeros."
        )
    gradients: list[Any] = []
    for name, child, value in zip(names, structure[2], returned, strict=True):
        if (entries := nests.align(child, value, lists_as_arrays=on_host)) is None:
            own = shapes[len(gradients) :][: nests.size(child)]
            raise ValueError(
                f"The backward of op {declaration.name!r} returned {nests.outline_of(value)} for "
                f"{name!r}, which is {nests.outline(child, own)}. A gradient has the structure "
                "of its input, and with one input it is returned bare."
            )
        gradients += entries
    return gradients


def _fit(
    gradient: Tensor,
    shape: Shape,
    spec: Spec,
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
    name: str,
    path: str,
) -> Tensor:
    extra = len(shape) - len(spec.shape)
    like_outputs = [output for output in outputs if may_equal(shape, output.shape)]
    aligned = list(zip(spec.shape, shape[extra:], strict=True)) if extra >= 0 else []
    broadcasts = extra >= 0 and all(own == 1 or may_equal([own], [got]) for own, got in aligned)
    # A model is built for any size, so a fixed one can't be right for an open axis.
    too_fixed = is_building() and any(own is None and got is not None for own, got in aligned)
    if too_fixed or not (may_equal(shape, spec.shape) or (like_outputs and broadcasts)):
        raise ValueError(
            f"The backward of op {name!r} returned a gradient of shape {shape} for {path!r}, "
            f"which has shape {spec.shape}. Return that shape. Only a gradient shaped like an "
            f"output ({', '.join(str(output.shape) for output in outputs)}) is summed for you, and "
            "only if the input broadcasts to it."
        )
    if like_outputs and all(own == 1 or (own is not None and own == got) for own, got in aligned):
        stretched = [extra + axis for axis, (own, got) in enumerate(aligned) if own != got]
        summed = ops.sum(gradient, axis=(*range(extra), *stretched))
        return ops.reshape(summed, spec.shape) if stretched else summed
    # The only input of unknown size has nothing to be broadcast against.
    alone = shape == spec.shape and sum(has_unknown(each.shape) for each in inputs) == 1
    summable = [] if alone else [output.sizes for output in like_outputs]
    label = f"the backward of op {name} returned a gradient of the wrong shape for {path}"
    return _fit_when_run(gradient, spec, summable, label)


def _fit_when_run(gradient: Tensor, spec: Spec, summable: Sequence[Shape], label: str) -> Tensor:
    """`_fit` for sizes that are known only at run time.

    A gradient with one of the `summable` shapes is summed to the input's shape. Any other mismatch
    fails in a reshape that is named after `label`, because some compilers drop an assertion.
    """
    actual, target = tuple(ops.shape(gradient)), spec.sizes
    if summable:
        gradient = _summed_when_run(gradient, spec)
    if summable or spec.shape.count(None) > 1:
        allowed = ops.stack(
            [ops.stack(list(x)) for x in (target, *summable) if len(x) == len(actual)]
        )
        fits = ops.any(ops.all(ops.equal(allowed, ops.stack(list(actual))), axis=1))
        first, *rest = target or (1,)
        target = (ops.where(fits, first, -2), *rest)
    with keras.name_scope(re.sub("[^A-Za-z0-9]+", "_", label)):
        fitted = ops.reshape(gradient, target)
    return fitted if target is spec.sizes else ops.reshape(fitted, spec.sizes)


def _summed_when_run(gradient: Tensor, spec: Spec) -> Tensor:
    if extra := len(gradient.shape) - len(spec.shape):
        gradient = ops.sum(gradient, axis=tuple(range(extra)))
    for axis, (known, size) in enumerate(zip(spec.shape, spec.sizes, strict=True)):
        if known == 1:
            gradient = ops.sum(gradient, axis=axis, keepdims=True)
        elif known is None:
            # The axis becomes (1, all) if the input's size is 1, and else (all, 1).
            sizes, is_one = tuple(ops.shape(gradient)), ops.equal(size, 1)
            pair = ops.where(is_one, 1, sizes[axis]), ops.where(is_one, sizes[axis], 1)
            parted = ops.reshape(gradient, (*sizes[:axis], *pair, *sizes[axis + 1 :]))
            gradient = ops.sum(parted, axis=axis + 1)
    return gradient
