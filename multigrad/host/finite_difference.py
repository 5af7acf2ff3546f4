"""Gradients of a black box, by differences."""

import dataclasses
import math
import numbers
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
from multigrad.base import nests
from multigrad.core.checks import PLAIN
from multigrad.engine.host_calls import callers
from multigrad.engine.rule import Caller
from multigrad.engine.tensors import Shape
from multigrad.host.difference_quotients import Neighbourhood, real_rows
from multigrad.host.job import Arrays, Job, sum_to
from multigrad.host.signature import CallShapes

# Bounds the memory of the shifted copies of an input, and of their outputs.
_ENTRIES_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True)
class FiniteDifference:
    """Estimates a host op's gradient by finite differences. Pass it as `gradient=`.

    For n values in a row of an input, "central" takes 2n further calls per row and "forward" n. A
    vectorized op takes that many per batch. Forward mode takes at most 4 and 2, at any n. An input that
    needs no gradient, such as `y_true`, costs no calls, except on eager TensorFlow.

    If the step dwarfs an entry, as 0.005 does a rate of 0.001, it is shortened until the slope settles,
    which takes more calls. A difference that is not finite is an error.

    In a driver with bounds, differences become one-sided beside a bound. An op that gets the unknowns
    themselves is never called outside. One that gets values computed from them may be, and if it raises
    or gives NaN there, the other side is used.

    Args:
        method: "central" or "forward".
        step: A fixed step, for a noisy function. The default is ε^⅓·max(|x|, scale) for central
            differences and ε^½·max(|x|, scale) for forward ones, where ε is the machine epsilon of the
            array that the function gets.
        scale: The typical size of the inputs. Setting it for small inputs spares the shortening.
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
    """The gradient for input `index`. `outputs` are those at `inputs`, or empty."""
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
    """Returns the Jacobian's columns for one input: the outputs' derivatives by each entry of a row."""
    columns = _measure_columns(settings, job, index, inputs, outputs)
    if jacobian := running_jacobian():
        point = [(x.shape, x.dtype, x.tobytes()) for x in inputs]
        options = [x if isinstance(x, PLAIN) else id(x) for x in nests.flatten(job.options)[0]]
        key = (id(job.declaration), index, *options, *point)
        # A graph runs several rows at once, and the first to come measures for all.
        lock, shared = jacobian.differences.setdefault(key, (threading.Lock(), []))
        with lock:
            if not shared:
                shared += list(columns)
        return shared
    return columns


def _measure_columns(
    settings: FiniteDifference, job: Job, index: int, inputs: Arrays, outputs: Arrays
) -> Iterator[list[np.ndarray]]:
    """Measures the columns by differences. Rows are independent, so one shift serves them all."""
    around = _neighbourhood(settings, job, index, inputs, outputs)
    steps, width = _steps(settings, around.rows), around.rows.shape[-1]
    entries = around.rows.size + around.center.size
    chunk = max(1, _ENTRIES_AT_ONCE // max(1, entries, math.prod(around.shapes.batch) * width))
    for start in range(0, width, chunk):
        columns = np.arange(start, min(start + chunk, width))
        found = around.slopes(steps, columns[:, None])
        for column, slopes in enumerate(found.by_shift, start):
            yield _over(slopes, steps[..., column], around.shapes)


def _neighbourhood(
    settings: FiniteDifference, job: Job, index: int, inputs: Arrays, outputs: Arrays
) -> Neighbourhood:
    points = 2 if settings.method == "central" else 1
    return Neighbourhood(job, index, inputs, outputs, points, may_shorten=settings.step is None)


def quotients(
    high: Arrays, low: Arrays, lengths: np.ndarray, shapes: CallShapes
) -> list[np.ndarray]:
    """Divides each output's change from `low` to `high` by its row's step length."""
    with np.errstate(all="ignore"):
        changes = [
            a.astype(np.result_type(a, np.float64)) - b for a, b in zip(high, low, strict=True)
        ]
    return _over(changes, lengths, shapes)


def _over(changes: Arrays, lengths: np.ndarray, shapes: CallShapes) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        pairs = zip(changes, shapes.outputs, strict=True)
        return [change / _per_row(lengths, core) for change, core in pairs]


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
            parts = _along(ways, settings, _neighbourhood(settings, job, index, inputs, outputs))
        for part in parts:
            totals = list(map(np.add, totals, part))
        if np.isfinite(ways).all() and not all(np.isfinite(total).all() for total in totals):
            raise _not_finite(job, index, "along its tangent")
    return totals


def _along(
    ways: np.ndarray, settings: FiniteDifference, around: Neighbourhood, is_rest: bool = False
) -> list[Arrays]:
    """Returns differences that add up to the slope along each row's tangent. Usually one is enough.

    The entry that moves most takes its usual step. `is_rest` marks what rounding left of a tangent.
    """
    reach = np.max(np.abs(ways) / _steps(settings, around.rows), axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        shift = np.where(np.isfinite(reach) & (reach > 0), ways / reach, 0)
    (slopes,), (moved,), is_shortened = around.slopes(shift, np.arange(ways.shape[-1])[None])
    if is_shortened:  # A step that suits the small entries would be lost in the others' rounding.
        groups = [ways * (is_small := around.is_dwarfed(shift, around.rows)), ways * ~is_small]
        if all(group.any() for group in groups):
            return [part for group in groups for part in _along(group, settings, around, is_rest)]
    with np.errstate(all="ignore"):
        parts: list[Arrays] = [_over(slopes, 1 / reach[..., 0], around.shapes)]
        missed = np.where(ways == 0, 0, ways - moved * reach)
    if not is_rest and (np.abs(missed) > 1e-3 * np.abs(ways)).any():  # Such an entry may be steep.
        parts += _along(missed, settings, around, is_rest=True)
    return parts


def _steps(settings: FiniteDifference, rows: np.ndarray) -> np.ndarray:
    if settings.step:
        return np.full(rows.shape, float(settings.step))
    power = 1 / 3 if settings.method == "central" else 1 / 2
    sizes = np.maximum(abs(rows), settings.scale, dtype=np.float64)
    return float(np.finfo(rows.dtype).eps) ** power * sizes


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
        "If a step leaves the function's domain, lower the `step`, use `method='forward'`, or give the "
        "solver `bounds`. If a fixed `step` is lost in rounding, raise it."
    )
