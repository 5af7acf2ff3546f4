"""Reverse mode on nests, which all the transforms are built on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from multigrad.base import nests
from multigrad.base.keras_internals import mask_of, set_masks
from multigrad.base.mode import Pull, changed, mode
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_differentiable
from multigrad.transforms.arguments import cotangents_for, tensors_of
from multigrad.transforms.watch import Watch
from multigrad.variables.visits import Run, recorded_runs

OnlyPull = Callable[[Any], Any] | None
"""Maps a function's value to its cotangent. Passing one promises that there will be just that one pull."""


class Linearized(NamedTuple):
    """A function's value at a point, and its pullback to that point.

    Attributes:
        finish: To be called after the last pull.
        require_places: Raises if no pull so far has reached one of the places that were varied.
        for_optimizer: Readies the gradient of a loss for Keras's optimizers.
    """

    value: Any
    pull: Callable[[Any], Any]
    point: Any
    finish: Callable[[], None] = lambda: None
    for_optimizer: Callable[[Any], Any] = lambda gradient: gradient
    require_places: Callable[[], None] = lambda: None


def for_gradients(pull: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps a pullback so that ops run their plain backward in it, even inside forward mode."""

    def gradients(cotangent: Any) -> Any:
        with changed(pull=Pull.GRADIENT):
            return pull(cotangent)

    return gradients


def linearize(
    f: Callable[..., Any], args: Sequence[Any], is_watched: bool = True, only_pull: OnlyPull = None
) -> tuple[Any, Callable[[Any], Any]]:
    """`vjp`, with a pullback that serves gradients and forward mode alike.

    `is_watched` refuses the ways in which `f` can lose a gradient, which costs an eager engine time.
    """
    leaves, structure = nests.flatten(tuple(args))
    inputs = tensors_of(leaves, structure, "args")
    varied = [index for index, tensor in enumerate(inputs) if is_differentiable(dtype_of(tensor))]
    point, structures = [inputs[index] for index in varied], list[nests.Structure]()
    given = [leaves[index] for index in varied]
    recorded = [(runs, len(runs)) for runs in recorded_runs()]

    def flat(*primals: Tensor) -> list[Tensor]:
        tensors = nests.replaced(inputs, varied, primals)
        set_masks(primals, map(mask_of, point))
        watch, arguments = Watch(primals, given), nests.unflatten(structure, tensors)
        results, result_structure = nests.flatten(
            watch.run(f, arguments) if is_watched else f(*arguments)
        )
        # Masks and the values at places must leave the engine's trace as results too.
        noted = [[run.value for run in runs[count:]] for runs, count in recorded]
        extras, extra_structure = nests.flatten((list(map(mask_of, results)), noted))
        # An engine may run this again for each pull.
        structures[:] = structures or [result_structure, extra_structure]
        return [*tensors_of(results, result_structure, "output"), *extras]

    def spread(cotangent: Any, results: list[Tensor]) -> list[Tensor | None]:
        count = nests.size(structures[0])
        of_outputs = cotangents_for(cotangent, results[:count], structures[0])
        return of_outputs + [None] * (len(results) - count)

    def seeds(results: list[Tensor]) -> list[Tensor | None]:
        assert only_pull is not None
        return spread(only_pull(nests.unflatten(structures[0], results)), results)

    if only_pull is None or mode().pull.is_transposing:
        results, pullback = plugin().vjp(flat, point)
    else:
        results, pullback = plugin().vjp_once(flat, point, seeds)
    output_structure, count = structures[0], nests.size(structures[0])
    outputs, extras = results[:count], results[count:]
    masks, noted = nests.unflatten(structures[1], extras)
    set_masks(outputs, masks)
    for (runs, count), values in zip(recorded, noted, strict=True):
        runs[count:] = [Run(value, is_in_derivative=True) for value in values]

    def pull(cotangent: Any) -> tuple[Any, ...]:
        pulled = pullback(spread(cotangent, results))
        return nests.unflatten(structure, nests.replaced([None] * len(leaves), varied, pulled))

    return nests.unflatten(output_structure, outputs), pull
