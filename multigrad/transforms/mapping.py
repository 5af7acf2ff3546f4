"""`vmap`: a function of one example, run on many."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue, impure_map
from multigrad.base.keras_internals import mask_of, set_mask, set_masks
from multigrad.base.mode import changed, enclosed_in, mode
from multigrad.engine.host_calls import raising_original_errors
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import with_shape
from multigrad.transforms.arguments import require_function, tensors_at, tensors_of, uncompiled
from multigrad.variables.body_reach import reaching
from multigrad.variables.scope import Scope


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Returns a function that runs `f` on each slice of its arguments, and stacks the results.

    Values and derivatives are those of a Python loop, and Keras's masks follow their tensors in and
    out. `f` may not write variables, add losses or draw from a `SeedGenerator`.

    The slices run together where the engine can vectorize `f`. They run in a loop:

    - outside compiled code, if `f` has a Python `if` on a value;
    - on torch, for `ops.cond`, a `while_loop`, and whatever else `torch.vmap` can't take, such as a GRU;
    - in eager TensorFlow, for a few rows or under a gradient;
    - in a TensorFlow graph, if `f` has a loop or an `ops.custom_gradient`.

    Args:
        f: Any function of tensors.
        in_axes: The axis to map, or a tuple with one per argument, and `None` for an argument that is
            shared. An entry may be a nest like its argument. Keyword arguments are mapped along their
            first axis if they are arrays or tensors, and are otherwise shared.
        out_axes: Where the new axis goes: one for all results, or a nest like them.

    Examples:
        >>> slopes = mg.vmap(mg.grad(lambda w, x: w * x * x), in_axes=(None, 0))
        >>> ops.convert_to_numpy(slopes(1.0, np.float32([1, 2, 3]))).tolist()
        [1.0, 4.0, 9.0]
    """
    require_function(f)
    for name, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        for axis in nests.flatten(axes)[0]:
            if not isinstance(axis, numbers.Integral) or isinstance(axis, bool):
                raise TypeError(f"vmap's `{name}` holds {axis!r:.60}, where an integer must be.")

    @uncompiled
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = nests.flatten((args, kwargs))
        paths = nests.paths(structure[2][0], "args") + nests.paths(structure[2][1], "kwargs")
        axes = _axis_of_each_leaf(in_axes, args, "in_axes")
        axes += [0 if len(getattr(x, "shape", ())) else None for x in leaves[len(axes) :]]
        leaves = _converted(leaves, axes, paths)
        chosen = [index for index, axis in enumerate(axes) if axis is not None]
        if not chosen:
            raise ValueError(f"With `in_axes={in_axes!r}`, vmap has no argument to map over.")
        stacks = _with_rows_first([(leaves[i], axes[i], paths[i]) for i in chosen])
        masks = [_mask_with_rows_first(leaves[index], axes[index]) for index in chosen]

        def on_one_row(rows: Sequence[Tensor], row_masks: Sequence[Tensor | None]) -> Any:
            set_masks(rows, row_masks)
            args, kwargs = nests.unflatten(structure, nests.replaced(leaves, chosen, rows))
            result = f(*args, **kwargs)
            return result, list(map(mask_of, nests.flatten(result)[0]))

        with reaching(f), enclosed_in("map"):
            return _with_new_axis_at(out_axes, *_map(on_one_row, [stacks, masks]))

    return mapped


def _map(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Maps over the first axis of each leaf."""
    stacks, structure = nests.flatten(arguments)
    outer_marker, structures = mode().row_marker, []

    def on_rows(rows: Sequence[Tensor]) -> list[Tensor]:
        results, result_structure = nests.flatten(function(*nests.unflatten(structure, rows)))
        structures.append(result_structure)
        return tensors_of(results, result_structure, "output")

    def flat(marker: Tensor, *rows: Tensor) -> list[Tensor]:
        marker = marker if outer_marker is None else ops.logical_and(marker, outer_marker)
        # A row's gradient by weights is its own, and is not to be averaged over replicas.
        scope = Scope(on_write=_refuse_write)
        with changed(row_marker=marker, shard=None):
            results = scope.run(on_rows, rows)
        if scope.would_lose_losses():
            raise RefusedValue.of(
                "map",
                "A function under `multigrad.vmap` can't add a loss, by `add_loss` or an activity "
                "regularizer. Return it, and add its mean outside.",
            )
        if not results:
            raise TypeError(
                "A function under `multigrad.vmap` must return a tensor or a nest of them."
            )
        return results

    markers = ops.ones((ops.shape(stacks[0])[0],), "bool")
    with raising_original_errors():
        results = plugin().vmap(flat, [markers, *stacks])
    return nests.unflatten(structures[-1], results)


def _refuse_write(variable: keras.Variable, value: Tensor) -> None:
    raise impure_map(f"writes the variable {variable.path!r}")


def _axis_of_each_leaf(axes: Any, nest: Any, name: str) -> list[int | None]:
    """Expands `axes`, a prefix of the nest, to one axis for each of the nest's leaves."""
    if not isinstance(axes, (list, tuple, Mapping)):
        return [axes] * len(nests.flatten(nest)[0])
    if isinstance(axes, Mapping) and isinstance(nest, Mapping) and set(axes) == set(nest):
        pairs = [(axes[key], nest[key]) for key in nest]
    elif isinstance(axes, Sequence) and isinstance(nest, (list, tuple)) and len(axes) == len(nest):
        pairs = list(zip(axes, nest, strict=True))
    else:
        raise ValueError(
            f"vmap's `{name}` has {axes!r} for {nests.outline_of(nest):.200}. Give one axis for all "
            "of that, or one for each entry."
        )
    return [axis for pair in pairs for axis in _axis_of_each_leaf(*pair, name)]


def _converted(leaves: Sequence[Any], axes: Sequence[Any], paths: Sequence[str]) -> list[Any]:
    """Makes tensors of what is mapped, and of shared arrays. All else reaches `f` untouched."""
    wanted = [
        index
        for index, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
        if axis is not None or isinstance(leaf, np.ndarray) or ops.is_tensor(leaf)
    ]
    tensors = tensors_at([leaves[i] for i in wanted], lambda index: paths[wanted[index]])
    return nests.replaced(leaves, wanted, tensors)


def _with_rows_first(inputs: Sequence[tuple[Tensor, Any, str]]) -> list[Tensor]:
    """Moves each mapped axis to the front, and checks the sizes. Each input is `(tensor, axis, path)`."""
    stacks: list[Tensor] = []
    first_path = inputs[0][2]
    for x, axis, path in inputs:
        if not -len(x.shape) <= axis < len(x.shape):
            raise ValueError(
                f"vmap's `in_axes` has the axis {axis} for {path}, whose shape is {tuple(x.shape)}. "
                "Use `None` for an argument that is shared, and an array for a list of numbers."
            )
        stack = ops.moveaxis(x, axis, 0) if axis else x
        if stacks:
            message = (
                f"vmap needs mapped axes of one size, but {first_path} has {stacks[0].shape[0]} slices "
                f"and {path} has {stack.shape[0]}. Check `in_axes`."
            )
            stack = with_shape(stack, (ops.shape(stacks[0])[0], *ops.shape(stack)[1:]), message)
        stacks.append(stack)
    return stacks


def _mask_with_rows_first(x: Tensor, axis: Any) -> Tensor | None:
    """The mask of `x`, with the mapped axis first. A mask that lacks that axis is repeated for each slice."""
    if (mask := mask_of(x)) is None:
        return None
    if (axis := axis % len(x.shape)) < len(mask.shape):
        return ops.moveaxis(mask, axis, 0)
    return ops.broadcast_to(mask, (ops.shape(x)[axis], *ops.shape(mask)))


def _with_new_axis_at(out_axes: Any, result: Any, masks: Sequence[Tensor | None]) -> Any:
    stacks, structure = nests.flatten(result)
    axes, paths = _axis_of_each_leaf(out_axes, result, "out_axes"), nests.paths(structure, "output")
    moved = []
    for stack, mask, axis, path in zip(stacks, masks, axes, paths, strict=True):
        if axis is None or not -len(stack.shape) <= axis < len(stack.shape):
            raise ValueError(
                f"vmap's `out_axes` has {axis} for {path}, which needs an axis from 0 to "
                f"{len(stack.shape) - 1}. Compute a result that is shared outside the map."
            )
        moved.append(ops.moveaxis(stack, 0, axis) if axis else stack)
        if mask is not None:
            if (axis := axis % len(stack.shape)) >= len(mask.shape):
                raise ValueError(
                    f"vmap's `out_axes` puts {path}'s new axis beyond its mask. Use 0."
                )
            set_mask(moved[-1], ops.moveaxis(mask, 0, axis))
    return nests.unflatten(structure, moved)
