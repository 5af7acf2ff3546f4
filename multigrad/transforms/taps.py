"""Gradients by places.

Adding zeros to an activation would give its gradient, but their shape is known only after a run. So the
activation passes through a *tap* instead: an identity whose backward notes the cotangent. Each tap also
takes the *anchor*, a scalar argument of the derivative, so that the engine's backward pass reaches it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.mode import changed, mode
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Gradients, Rule, Tensor, Tensors
from multigrad.engine.tensors import dtype_of, is_differentiable
from multigrad.transforms.places import Place, recording
from multigrad.variables.visits import Stage

Key = tuple[int, int, int]  # The indices of a place, of a run, and of a leaf of its value.


class Taps:
    """The taps for one derivative by some places. With no places, it does nothing."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places
        self._unreached: dict[int, set[int]] = {}  # By the index of a place, its chosen runs.

    def anchor(self) -> Tensor | None:
        return ops.zeros((), "float32") if self.places else None

    def run(self, f: Callable[[], Any], anchor: Tensor) -> tuple[Any, list[list[Any]]]:
        """Returns `f()`, and for each place its value in each run."""
        if not self.places:
            return f(), []
        tap = functools.partial(self._tapped, anchor)
        result, runs = recording(f, self.places, Stage.DIFFERENTIATE, tap)
        for index, (place, each) in enumerate(zip(self.places, runs, strict=True)):
            chosen = set(nests.flatten(place.among(range(len(each))))[0])
            leaves = nests.flatten([each[run].value for run in chosen])[0]
            if not any(is_differentiable(dtype_of(x)) for x in leaves):
                found = ", ".join(dict.fromkeys(map(dtype_of, leaves))) or "None"
                raise TypeError(
                    f"A derivative needs floats, but `{place}` is {found}. For tokens, take the output "
                    "of their embedding."
                )
            # A slope may well be constant, so a second derivative may be zero.
            if not any(each[run].is_in_derivative for run in chosen):
                self._unreached[index] = chosen
        return result, [[run.value for run in each] for each in runs]

    def chosen(self, entries: Sequence[Sequence[Any]]) -> list[Any]:
        """Picks what each place stands for, given an entry for each of its runs."""
        return list(itertools.starmap(Place.among, zip(self.places, entries, strict=True)))

    def pull(
        self, pull: Callable[[Any], Any], cotangent: Any, values: Sequence[Sequence[Any]]
    ) -> tuple[Any, list[Any]]:
        """Returns `pull(cotangent)`, and the gradient by each place. `values` are what `run` gave."""
        if not self.places:
            return pull(cotangent), []
        noted: dict[Key, Tensor] = {}
        with changed(tapped={**mode().tapped, self: noted}):
            result = pull(cotangent)
        for place, run, _ in noted:
            if run in self._unreached.get(place, ()):
                del self._unreached[place]

        def gradient(place: int, run: int) -> Any:
            leaves, structure = nests.flatten(values[place][run])
            found = [_or_zeros(noted.get((place, run, i)), x) for i, x in enumerate(leaves)]
            return nests.unflatten(structure, found)

        runs = self.chosen([range(len(each)) for each in values])
        return result, [
            nests.map_leaves(functools.partial(gradient, place), each)
            for place, each in enumerate(runs)
        ]

    def require_reached(self) -> None:
        if self._unreached:
            raise RefusedValue.of(
                "closure",
                f"The result doesn't depend on `{self.places[min(self._unreached)]}`, so that gradient "
                "would be zero. Its layer ran, but feeds another output, or one that has no gradient, as "
                "after `stop_gradient` or a cast to integers. Choose a place that leads to the result.",
            )

    def _tapped(self, anchor: Tensor, place: int, run: int, value: Any) -> Any:
        leaves, structure = nests.flatten(value)
        tapped = [
            tap(x, functools.partial(self._note, (place, run, index)), anchor)
            if is_differentiable(dtype_of(x))
            else x
            for index, x in enumerate(leaves)
        ]
        return nests.unflatten(structure, tapped)

    def _note(self, key: Key, cotangent: Tensor) -> None:
        # Another derivative's backward pass may come through here too.
        if (noted := mode().tapped.get(self)) is not None:
            noted[key] = cotangent


def tap(x: Tensor, note: Callable[[Tensor], None], *anchors: Tensor) -> Tensor:
    """Returns `x` through an identity rule, which passes each cotangent that reaches it to `note`."""

    def backward(_: Tensors, cotangents: Gradients, needs: Sequence[bool]) -> list[Tensor | None]:
        if cotangents[0] is not None:
            note(cotangents[0])
        return [cotangents[0] if needs[0] else None, *[None] * len(anchors)]

    rule = Rule("wrt", "`wrt=`", lambda inputs: [inputs[0]], backward, lambda *_: [])
    return plugin().custom_vjp(rule, [x, *anchors])[0]


def _or_zeros(gradient: Tensor | None, value: Tensor) -> Tensor | None:
    if gradient is None and is_differentiable(dtype_of(value)):
        return ops.zeros_like(value)
    return gradient
