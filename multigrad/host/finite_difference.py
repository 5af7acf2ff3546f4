"""Gradients of a black box, by differences."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
from multigrad.base import nests
from multigrad.core.checks import PLAIN
from multigrad.engine.host_calls import callers
from multigrad.engine.rule import Caller
from multigrad.engine.tensors import Shape
from multigrad.host.job import Arrays, Job, sum_to
from multigrad.host.signature import CallShapes

_ENTRIES_AT_ONCE = 2**22  # Bounds the memory of the shifted copies of an input.


@dataclasses.dataclass(frozen=True)
class FiniteDifference:
    """Pass as a host op's `gradient=` when it has no backward.

    For n values in a row of an input, "central" takes 2n further calls per row and "forward" n.
    A tangent takes at most 4 and 2, at any n.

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


def running_jacobian() -> Caller | None:
    """The caller that is taking a whole Jacobian. Its rows or columns share one set of differences."""
    return next((each for each in reversed(callers()) if each.directions is not None), None)


def estimate(
    settings: FiniteDifference,
    job: Job,
    index: int,
    inputs: Arrays,
    cotangents: Arrays,
    outputs: Arrays,
) -> np.ndarray:
    """The gradient for input `index`. Forward differences start from `outputs`, if given."""
    shapes, x = job.shapes(inputs), inputs[index]
    rows = real_rows(x, shapes.inputs[index])
    slopes = np.zeros((*shapes.batch, rows.shape[-1]))
    for column, derivatives in enumerate(_columns(settings, job, index, inputs, outputs)):
        slopes[..., column] = weighted(derivatives, cotangents, shapes)
    return as_gradient(slopes, job, index, inputs, cotangents)


def weighted(derivatives: Arrays, cotangents: Arrays, shapes: CallShapes) -> np.ndarray:
    """For each row, the sum of its outputs' derivatives times their cotangents."""
    total = np.zeros(shapes.batch)
    with np.errstate(all="ignore"):
        for dy, derivative in zip(cotangents, derivatives, strict=True):
            if dy.dtype.kind in "fc":
                terms = np.where(dy == 0, 0, (dy.conj() * derivative).real)
                total += terms.sum(tuple(range(len(shapes.batch), terms.ndim)))
    return total


def as_gradient(
    slopes: np.ndarray, job: Job, index: int, inputs: Arrays, cotangents: Arrays
) -> np.ndarray:
    """Checks slopes that are laid out like `real_rows`, and gives them that input's shape and dtype."""
    shapes, x = job.shapes(inputs), inputs[index]
    rows = real_rows(x, core := shapes.inputs[index])
    _require_finite(slopes, cotangents, job, index, np.broadcast_to(rows, slopes.shape))
    slopes = slopes.view(np.result_type(x, np.float64))
    return sum_to(slopes.reshape(shapes.batch + core), x.shape).astype(x.dtype)


def _columns(
    settings: FiniteDifference, job: Job, index: int, inputs: Arrays, outputs: Arrays
) -> Iterable[list[np.ndarray]]:
    """For each place in a row of that input: the outputs' derivatives by it."""
    columns = _measure_columns(settings, job, index, inputs, outputs)
    if jacobian := running_jacobian():
        point = [(x.shape, x.dtype, x.tobytes()) for x in inputs]
        options = [x if isinstance(x, PLAIN) else id(x) for x in nests.flatten(job.options)[0]]
        key = (id(job.declaration), index, *options, *point)
        if key not in jacobian.differences:
            jacobian.differences[key] = list(columns)
        return jacobian.differences[key]
    return columns


def _measure_columns(
    settings: FiniteDifference, job: Job, index: int, inputs: Arrays, outputs: Arrays
) -> Iterator[list[np.ndarray]]:
    """Rows are independent, so one shift serves them all."""
    shapes, x = job.shapes(inputs), inputs[index]
    rows = real_rows(x, shapes.inputs[index])
    width, central, step = rows.shape[-1], settings.method == "central", _steps(settings, rows)
    above = (rows + step).astype(rows.dtype)
    below = (rows - step).astype(rows.dtype) if central else rows
    lengths = above.astype(np.float64) - below  # The step that rounding left.
    if not central and not outputs:
        outputs = job.evaluate([inputs], shapes)[0][0]

    def shifted(target: np.ndarray, column: int) -> Arrays:
        moved = rows.copy()
        moved[..., column] = target[..., column]
        return [*inputs[:index], moved.view(x.dtype).reshape(x.shape), *inputs[index + 1 :]]

    chunk = max(1, _ENTRIES_AT_ONCE // max(1, math.prod(shapes.batch) * width))
    for start in range(0, width, chunk):
        columns = range(start, min(start + chunk, width))
        targets = (above, below) if central else (above,)
        points = [shifted(target, column) for target in targets for column in columns]
        values = [ys for ys, _ in job.evaluate(points, shapes)]
        for offset, column in enumerate(columns):
            low = values[len(columns) + offset] if central else outputs
            yield quotients(values[offset], low, lengths[..., column], shapes)


def quotients(
    high: Arrays, low: Arrays, lengths: np.ndarray, shapes: CallShapes
) -> list[np.ndarray]:
    """Each output's change, over its row's length."""
    with np.errstate(all="ignore"):
        return [
            (a.astype(np.result_type(a, np.float64)) - b) / _per_row(lengths, core)
            for a, b, core in zip(high, low, shapes.outputs, strict=True)
        ]


def _per_row(values: np.ndarray, core: Shape) -> np.ndarray:
    return values.reshape(values.shape + (1,) * len(core))


def estimate_tangents(
    settings: FiniteDifference,
    job: Job,
    varied: Sequence[int],
    inputs: Arrays,
    tangents: Arrays,
    outputs: Arrays,
) -> list[np.ndarray]:
    """The outputs' tangents, summed over the varied inputs."""
    shapes = job.shapes(inputs)
    totals = [np.zeros(shapes.batch + core) for core in shapes.outputs]
    for index in (index for index in varied if tangents[index].any()):
        ways = real_rows(tangents[index], shapes.inputs[index]).astype(np.float64)
        if (jacobian := running_jacobian()) and ways.shape[-1] < (jacobian.directions or 0):
            parts: Iterable[Arrays] = (
                [
                    x * _per_row(ways[..., place], core)
                    for x, core in zip(column, shapes.outputs, strict=True)
                ]
                for place, column in enumerate(_columns(settings, job, index, inputs, outputs))
            )
        else:
            first, missed = _along(ways, settings, job, index, inputs, outputs)
            parts = [first]
            if (np.abs(missed) > 1e-3 * np.abs(ways))[
                ways != 0
            ].any():  # Such an entry may be steep.
                parts = [first, _along(missed, settings, job, index, inputs, outputs)[0]]
        for part in parts:
            totals = list(map(np.add, totals, part))
        if np.isfinite(ways).all() and not all(np.isfinite(total).all() for total in totals):
            raise _not_finite(job, index, "along its tangent")
    return totals


def _along(
    ways: np.ndarray,
    settings: FiniteDifference,
    job: Job,
    index: int,
    inputs: Arrays,
    outputs: Arrays,
) -> tuple[list[np.ndarray], np.ndarray]:
    """One difference along each row's tangent, and the part of that tangent which rounding lost.

    The entry that moves most takes its usual step.
    """
    shapes, x, central = job.shapes(inputs), inputs[index], settings.method == "central"
    rows = real_rows(x, shapes.inputs[index])
    reach = np.max(np.abs(ways) / _steps(settings, rows), axis=-1, keepdims=True)
    shift = np.divide(ways, reach, out=np.zeros_like(ways), where=np.isfinite(reach) & (reach > 0))
    ends = [(rows + side * shift).astype(rows.dtype) for side in (1, -1 if central else 0)]
    points = [nests.replaced(inputs, [index], [end.view(x.dtype).reshape(x.shape)]) for end in ends]
    values = [
        ys for ys, _ in job.evaluate(points[:1] if outputs and not central else points, shapes)
    ]
    high, low = [*values, list(outputs)][:2]
    moved = ends[0].astype(np.float64) - ends[1]
    with np.errstate(all="ignore"):  # How far along the tangent the two ends lie, after rounding.
        lengths = np.sum(moved * shift, -1) / np.sum(ways * shift, -1)
    lengths = np.where(reach[..., 0] == 0, np.inf, lengths)
    return quotients(high, low, lengths, shapes), ways - moved / lengths[..., None]


def real_rows(x: np.ndarray, core: Shape) -> np.ndarray:
    """With the core axes as one, along which a complex entry takes two places."""
    rows = np.ascontiguousarray(x).reshape((*x.shape[: x.ndim - len(core)], math.prod(core)))
    return rows.view(np.finfo(x.dtype).dtype)


def _steps(settings: FiniteDifference, rows: np.ndarray) -> np.ndarray | float:
    power = 1 / 3 if settings.method == "central" else 1 / 2
    return settings.step or np.finfo(rows.dtype).eps ** power * np.maximum(
        abs(rows), settings.scale
    )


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
        "domain, lower the `step`, or FiniteDifference's `scale`, or use `method='forward'`. If a fixed "
        "`step` is lost in rounding, raise it."
    )
