"""Finds out whether a step lets one row of the batch affect another, by running it on made-up rows.

Running the step under `vmap` would rule that out, but also dropout, batch statistics and learned state.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from multigrad.base import nests
from multigrad.engine.plugin import plugin
from multigrad.engine.tensors import Spec, cast, is_differentiable, is_float, to_numpy
from multigrad.variables.functional import functional

# A step may mix rows only beyond a threshold, as one does that clips by the norm of the whole batch.
_OWN_SCALES = (1, 1e2, -1e2, 1e5, -1e5)
_OTHER_SCALES = (0.2, 5, 1e7, -1e7)


def mixes_rows(
    step: Callable[..., Any],
    state: Sequence[Spec],
    inputs: Sequence[Spec],
    variables: Sequence[keras.Variable],
    training: bool,
) -> bool:
    """Whether a row's results change with its neighbours. Each spec describes one row."""
    weights = [cast(_made_up(each.shape, each.dtype, 1), each.dtype) for each in variables]

    def results_at(own: float, other: float) -> list[np.ndarray] | None:
        """`None` if they show nothing: the step failed on such rows, or it takes batch statistics."""
        scales = other, own, other, other
        batch = [
            [
                cast(np.stack([_made_up(x.shape, x.dtype, s) for s in scales]), x.dtype)
                for x in specs
            ]
            for specs in (state, inputs)
        ]
        try:
            with plugin().setting("repeatable"):
                results, scope = functional(step, variables)(weights, *batch, training)
            if training and any(is_float(each.dtype) for each, _ in scope.written.values()):
                return None
            return [to_numpy(y) for y in nests.flatten(results)[0]]
        except Exception:
            return None

    first, again = results_at(1, 0.2), results_at(1, 0.2)
    if first and any(y.shape[:1] != (4,) for y in first):
        return True
    if not (first and again) or _differ(first, again, 1):  # It may draw with no seed.
        return False
    for own in _OWN_SCALES:
        found = filter(None, (results_at(own, other) for other in _OTHER_SCALES))
        if any(_differ(*pair, own) for pair in itertools.combinations(found, 2)):
            return True
    return False


def _made_up(shape: Sequence[Any], dtype: str, scale: float) -> np.ndarray:
    sizes = [size if isinstance(size, int) else 2 for size in shape]
    if not is_differentiable(dtype):  # A mask must keep something, and an index be in range.
        return np.full(sizes, abs(scale) >= 1 if dtype == "bool" else scale > 1)
    return scale * np.random.default_rng(0).uniform(0.25, 0.75, sizes)


def _differ(some: Sequence[np.ndarray], others: Sequence[np.ndarray], scale: float) -> bool:
    """Compares the second rows. A solver in the step stops, or gives NaN, for all rows at once."""
    for a, b in zip(some, others, strict=True):
        is_close = np.isclose(a[1], b[1], rtol=1e-4, atol=1e-6 * abs(scale))
        if np.any(~is_close & np.isfinite(a[1]) & np.isfinite(b[1])):
            return True
    return False
