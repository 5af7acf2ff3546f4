"""Gradients of a black box, by differences."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Literal

import numpy as np
from multigrad.base import nests
from multigrad.engine.tensors import Shape
from multigrad.host.job import Arrays, Job, sum_to
from multigrad.host.signature import CallShapes

_ENTRIES_AT_ONCE = 2**22  # Bounds the memory of the shifted copies of an input.


@dataclasses.dataclass(frozen=True)
class FiniteDifference:
    """Pass as a host op's `gradient=` when it has no backward.

    For n values in a row of an input, "central" takes 2n further calls per row and "forward" n.
    A tangent takes 2 and 1, at any n.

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
    cotangents: Arrays,
    outputs: Arrays,
) -> np.ndarray:
    """The gradient for input `index`. Rows are independent, so one shift serves them all.

    Forward differences start from `outputs`, if given.
    """
    shapes, x = job.shapes(inputs), inputs[index]
    core = shapes.inputs[index]
    rows = _real_rows(x, core)
    width, central, step = rows.shape[-1], settings.method == "central", _steps(settings, rows)
    above = (rows + step).astype(rows.dtype)
    below = (rows - step).astype(rows.dtype) if central else rows
    if not central and not outputs:
        outputs = job.evaluate([inputs], shapes)[0][0]

    def shifted(target: np.ndarray, column: int) -> Arrays:
        moved = rows.copy()
        moved[..., column] = target[..., column]
        return [*inputs[:index], moved.view(x.dtype).reshape(x.shape), *inputs[index + 1 :]]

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
    slopes = slopes.view(np.result_type(x, np.float64))
    return sum_to(slopes.reshape(shapes.batch + core), x.shape).astype(x.dtype)


def estimate_tangents(
    settings: FiniteDifference,
    job: Job,
    varied: Sequence[int],
    inputs: Arrays,
    tangents: Arrays,
    outputs: Arrays,
) -> list[np.ndarray]:
    """The outputs' tangents, from one difference along the tangent of each varied input."""
    shapes, central = job.shapes(inputs), settings.method == "central"
    totals = [np.zeros(shapes.batch + core) for core in shapes.outputs]
    for index in (index for index in varied if tangents[index].any()):
        x, core = inputs[index], shapes.inputs[index]
        rows, ways = _real_rows(x, core), _real_rows(tangents[index], core).astype(np.float64)
        # In each row, the entry that moves most for its size takes its usual step.
        reach = np.max(np.abs(ways) / _steps(settings, rows), axis=-1, keepdims=True)
        is_usable = np.isfinite(reach) & (reach > 0)
        shift = np.divide(ways, reach, out=np.zeros_like(ways), where=is_usable)
        ends = [(rows + side * shift).astype(rows.dtype) for side in (1, -1 if central else 0)]
        points = [
            nests.replaced(inputs, [index], [end.view(x.dtype).reshape(x.shape)]) for end in ends
        ]
        is_known = bool(outputs) and not central
        values = [ys for ys, _ in job.evaluate(points[: 2 - is_known], shapes)] + [list(outputs)]
        with np.errstate(all="ignore"):
            # How far along the tangent the two ends lie, after rounding.
            length = np.sum((ends[0].astype(np.float64) - ends[1]) * shift, -1) / np.sum(
                ways * shift, -1
            )
            factor = np.where(is_usable[..., 0], 1 / length, 0 * reach[..., 0])
            for place, (high, low) in enumerate(zip(*values[:2], strict=True)):
                per_row = factor.reshape(factor.shape + (1,) * len(shapes.outputs[place]))
                totals[place] = totals[place] + _change(high, low) * per_row
        if np.isfinite(ways).all() and not all(np.isfinite(total).all() for total in totals):
            raise _not_finite(job, index, "along its tangent")
    return totals


def _real_rows(x: np.ndarray, core: Shape) -> np.ndarray:
    """With the core axes as one, along which a complex entry takes two places."""
    rows = np.ascontiguousarray(x).reshape((*x.shape[: x.ndim - len(core)], math.prod(core)))
    return rows.view(np.finfo(x.dtype).dtype)


def _steps(settings: FiniteDifference, rows: np.ndarray) -> np.ndarray | float:
    power = 1 / 3 if settings.method == "central" else 1 / 2
    return settings.step or np.finfo(rows.dtype).eps ** power * np.maximum(
        abs(rows), settings.scale
    )


def _change(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return high.astype(np.result_type(high, np.float64)) - low


def _weighted_change(
    high: Arrays, low: Arrays, cotangents: Arrays, shapes: CallShapes
) -> np.ndarray:
    total = np.zeros(shapes.batch)
    with np.errstate(all="ignore"):
        for a, b, dy in zip(high, low, cotangents, strict=True):
            if dy.dtype.kind in "fc":
                change = np.where(dy == 0, 0, (dy.conj() * _change(a, b)).real)
                total += change.sum(tuple(range(len(shapes.batch), change.ndim)))
    return total


def _require_finite(
    slopes: np.ndarray, cotangents: Arrays, job: Job, index: int, x: np.ndarray
) -> None:
    # An overflow in dy is not the function's fault, and loss scaling needs to see it.
    if np.isfinite(slopes).all() or not all(np.isfinite(dy).all() for dy in cotangents):
        return
    *row, column = map(int, np.argwhere(~np.isfinite(slopes))[0])
    where = f"in row {row} at entry {column}, whose value is {x[(*row, column)]}"
    raise _not_finite(job, index, where)


def _not_finite(job: Job, index: int, where: str) -> Exception:
    return FloatingPointError(
        f"{job.label} has a non-finite finite difference for {job.paths[index]!r}, {where}. "
        "If a step leaves the function's "
        "domain, lower FiniteDifference's `scale` or `step`, or use `method='forward'`. If a fixed "
        "`step` is lost in rounding, raise it."
    )
