"""Gradients of a black box, by differences."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Literal

import numpy as np
from multigrad.host.job import Arrays, Job, sum_to
from multigrad.host.signature import CallShapes

_ENTRIES_AT_ONCE = 2**22  # Bounds the memory of the shifted copies of an input.


@dataclasses.dataclass(frozen=True)
class FiniteDifference:
    """Pass as a host op's `gradient=` when it has no backward.

    For n values in a row of an input, "central" takes 2n further calls per row and "forward" n.

    Args:
        method: "central" or "forward".
        step: A fixed step. The default is ε^⅓·max(|x|, scale) for central differences and
            ε^½·max(|x|, scale) for forward ones, with ε of the array that the function gets.
        scale: The size below which the step stops shrinking with `x`.
    """

    method: Literal["central", "forward"] = "central"
    step: float | None = None
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.method not in ("central", "forward"):
            raise ValueError(
                f"FiniteDifference's `method` must be 'central' or 'forward', not {self.method!r}."
            )
        for name in ("scale",) if self.step is None else ("scale", "step"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                raise ValueError(
                    f"FiniteDifference's `{name}` must be a positive number, not {value!r}."
                )


def estimate(
    settings: FiniteDifference,
    job: Job,
    index: int,
    inputs: Arrays,
    cotangents: Sequence[np.ndarray | None],
    outputs: Arrays,
) -> np.ndarray:
    """The gradient for input `index`. Rows are independent, so one shift serves them all.

    Forward differences start from `outputs`, if given. Integer outputs have no cotangent.
    """
    shapes, x = job.shapes(inputs), inputs[index]
    core = shapes.inputs[index]
    width = math.prod(core)
    rows = x.reshape((*x.shape[: x.ndim - len(core)], width))
    central = settings.method == "central"
    power = 1 / 3 if central else 1 / 2
    step = settings.step or np.finfo(x.dtype).eps ** power * np.maximum(abs(rows), settings.scale)
    above = (rows + step).astype(x.dtype)
    below = (rows - step).astype(x.dtype) if central else rows
    if not central and not outputs:
        outputs = job.evaluate([inputs], shapes)[0][0]

    def shifted(target: np.ndarray, column: int) -> Arrays:
        moved = rows.copy()
        moved[..., column] = target[..., column]
        return [*inputs[:index], moved.reshape(x.shape), *inputs[index + 1 :]]

    changes = np.zeros((*shapes.batch, width))
    chunk = max(1, _ENTRIES_AT_ONCE // max(1, math.prod(shapes.batch) * width))
    for start in range(0, width, chunk):
        columns = range(start, min(start + chunk, width))
        targets = (above, below) if central else (above,)
        points = [shifted(target, column) for target in targets for column in columns]
        values = [ys for ys, _ in job.evaluate(points, shapes)]
        for offset, column in enumerate(columns):
            low = values[len(columns) + offset] if central else outputs
            changes[..., column] = _weighted_change(values[offset], low, cotangents, shapes)
    with np.errstate(all="ignore"):
        slopes = changes / (above.astype(np.float64) - below)  # The step that rounding left.
    _require_finite(slopes, cotangents, job, index, np.broadcast_to(rows, slopes.shape))
    return sum_to(slopes.reshape(shapes.batch + core), x.shape).astype(x.dtype)


def _weighted_change(
    high: Arrays, low: Arrays, cotangents: Sequence[np.ndarray | None], shapes: CallShapes
) -> np.ndarray:
    total = np.zeros(shapes.batch)
    with np.errstate(all="ignore"):
        for a, b, dy in zip(high, low, cotangents, strict=True):
            if dy is not None:
                change = np.where(dy == 0, 0, dy * (a.astype(np.float64) - b))
                total += change.sum(tuple(range(len(shapes.batch), change.ndim)))
    return total


def _require_finite(
    slopes: np.ndarray, cotangents: Sequence[np.ndarray | None], job: Job, index: int, x: np.ndarray
) -> None:
    # An overflow in dy is not the function's fault, and loss scaling needs to see it.
    if np.isfinite(slopes).all() or not all(
        dy is None or np.isfinite(dy).all() for dy in cotangents
    ):
        return
    *row, column = map(int, np.argwhere(~np.isfinite(slopes))[0])
    raise FloatingPointError(
        f"{job.label} has a non-finite finite difference for {job.paths[index]!r}, in row {row} at "
        f"entry {column}, whose value is {x[(*row, column)]}. If a step leaves the function's "
        "domain, lower FiniteDifference's `scale` or `step`, or use `method='forward'`. If a fixed "
        "`step` is lost in rounding, raise it."
    )
