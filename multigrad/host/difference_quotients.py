"""The slopes of a host op along short shifts of one input.

Two things can spoil a difference. The step may dwarf the entry, as 0.005 does a rate of 0.001. Such a
difference is taken again with ever shorter steps, until two agree. Or the step may cross a bound of the
solver that is waiting. Both points then lie on the other side, which keeps the order of accuracy.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from multigrad.base import nests
from multigrad.engine.host_calls import callers
from multigrad.engine.tensors import Shape
from multigrad.host.job import Arrays, Job, sum_to

_SHRINK = 8  # The factor by which each step is shorter than the last.
_AT_ZERO = 1e-6  # The size of an entry that is 0, beside its usual step. It limits the shrinking.


class Slopes(NamedTuple):
    by_shift: list[list[np.ndarray]]  # For each shift, each output's change over its full length.
    moved: np.ndarray  # The shifts as rounding left them, at their full length.
    is_shortened: bool  # Whether some slope comes from a shorter step.


class _Shifts(NamedTuple):
    """Moves of one input. The axes of each array are (shift, *rows, entry that the shift moves)."""

    places: np.ndarray  # In a row. It has no axes for the rows.
    starts: np.ndarray
    lengths: np.ndarray

    def only(self, which: np.ndarray) -> "_Shifts":
        return _Shifts(*(each[which] for each in self))


class _Quotients(NamedTuple):
    """Difference quotients, with the axes (shift, *rows, output entry). `moved` ends in input entries."""

    slopes: np.ndarray  # Per whole shift.
    bends: np.ndarray  # How the two points disagree on the slope. With one point, it is infinite.
    spacing: np.ndarray  # The share of the shift between the nearest points.
    moved: np.ndarray  # The shift as rounding left it.


@dataclasses.dataclass
class Neighbourhood:
    """The op around `inputs`, as a function of the one at `index`. Its rows all move at once.

    Attributes:
        outputs: Those at `inputs`. They are computed if empty.
        points: How many to evaluate for each shift, which is also the order of accuracy: 1 or 2.
        may_shorten: False if the user has fixed the step.
    """

    job: Job
    index: int
    inputs: Arrays
    outputs: Arrays
    points: int
    may_shorten: bool

    def __post_init__(self) -> None:
        self.shapes = self.job.shapes(self.inputs)
        rows = real_rows(self.inputs[self.index], self.shapes.inputs[self.index])
        self.rows = rows.reshape((1,) * (len(self.shapes.batch) + 1 - rows.ndim) + rows.shape)
        self.epsilon = float(np.finfo(rows.dtype).eps)
        self.small = self.epsilon ** (0.5 / (self.points + 1))  # The usual step is its square.
        self.bounds, self.errors = _bounds_on(self.rows), list[Exception]()
        self.center = self._joined(
            self.outputs or self.job.evaluate([self.inputs], self.shapes)[0][0]
        )

    def slopes(self, steps: np.ndarray, places: np.ndarray) -> Slopes:
        """Measures one slope per row of `places`, which lists the entries that move by their `steps`."""
        shifts = _Shifts(places, _taken(self.rows, places), _taken(steps, places))
        found = self._quotients(shifts)
        slopes = found.slopes
        if self.may_shorten and self.is_dwarfed(shifts.lengths, shifts.starts).any():
            slopes = self._shortened(shifts, found)
        if self.errors and not np.isfinite(slopes).all():
            raise self.errors[0]
        cores = self.shapes.outputs
        parts = np.split(slopes, np.cumsum(list(map(math.prod, cores)))[:-1], axis=-1)
        by_output = [
            part.reshape(part.shape[:-1] + core) for part, core in zip(parts, cores, strict=True)
        ]
        by_shift = [[each[i, ...] for each in by_output] for i in range(len(places))]
        is_same = np.array_equal(slopes, found.slopes, equal_nan=True)
        return Slopes(by_shift, found.moved, not is_same)

    def is_dwarfed(self, steps: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Which entries are so small that the function may bend within their step."""
        return abs(steps) > self.small * abs(entries)

    def _shortened(self, shifts: _Shifts, usual: _Quotients) -> np.ndarray:
        """Shortens each step until two slopes agree. If none do, as with noise, the usual one is kept."""
        slopes, small, lengths = usual.slopes.copy(), self.small, abs(shifts.lengths)
        with np.errstate(all="ignore"):
            sizes = np.where(shifts.starts == 0, _AT_ZERO * lengths, abs(shifts.starts))
            excess = np.where(lengths == 0, 0, lengths / sizes).max(-1, keepdims=True)
            is_straight = (usual.bends <= 2 * small * abs(slopes)) & np.isfinite(slopes)
        in_doubt = (excess > small) & ~is_straight & np.isfinite(self.center)
        largest = abs(np.where(np.isfinite(self.center), self.center, 0)).max(-1, initial=0)
        previous, share = slopes.copy(), 1.0
        while (which := in_doubt.any(tuple(range(1, in_doubt.ndim)))).any():
            shorter = self._quotients(shifts.only(which), share := share / _SHRINK)
            with np.errstate(all="ignore"):
                rounding = 4 * self.epsilon * largest[..., None] / shorter.spacing
                allowed = small**self.points * abs(shorter.slopes) + rounding
                gaps = abs(shorter.slopes - previous[which])
            agree = in_doubt[which] & np.isfinite(gaps) & (gaps <= allowed)
            # A function that rounds its input gives 0 for every step that is short enough.
            slopes[which] = np.where(agree & (previous[which] != 0), previous[which], slopes[which])
            in_doubt[which] &= ~agree & (share * _SHRINK * excess[which] > small**2)
            previous[which] = shorter.slopes
        return slopes

    def _quotients(self, shifts: _Shifts, share: float = 1.0) -> _Quotients:
        """Takes the differences over `share` of each shift, on one side if a bound is in the way."""
        sides = np.array([share, -share][: self.points]).reshape(-1, *[1] * shifts.lengths.ndim)
        if self.bounds is None:
            return self._through(shifts, *self._evaluate(shifts, sides))
        one_sided = share * np.arange(1, self.points + 1).reshape(sides.shape)
        up, down = (_room(shifts, side, self.bounds) for side in (1, -1))
        fits = (up >= share) & ((down >= share) | (self.points == 1))
        room = np.minimum(np.maximum(up, down) / one_sided[-1], 1)
        sides = np.where(fits | (room == 0), sides, one_sided * np.where(up < down, -room, room))
        ends, values = self._evaluate(shifts, sides)
        # An input that is computed from the unknowns shows its bound only by failing beyond it.
        has_failed = (np.isfinite(self.center) & ~np.isfinite(values)).any(-1, keepdims=True)
        if has_failed.any():
            has_failed = sum_to(has_failed, (*ends.shape[:-1], 1)) > 0
            away = -np.sign((sides * has_failed).sum(0))
            ends, values = self._evaluate(shifts, np.where(away, one_sided * away, sides))
        return self._through(shifts, ends, values)

    def _evaluate(self, shifts: _Shifts, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the entries end at those multiples of each shift, and the outputs there."""
        ends = (shifts.starts + sides * shifts.lengths).astype(self.rows.dtype)
        points = [
            self._inputs_with(places, entries)
            for side in ends
            for places, entries in zip(shifts.places, side, strict=True)
        ]
        return ends, np.reshape(self._values(points), ends.shape[:2] + self.center.shape)

    def _inputs_with(self, places: np.ndarray, entries: np.ndarray) -> Arrays:
        rows, x = self.rows.copy(), self.inputs[self.index]
        rows[..., places] = entries
        return nests.replaced(self.inputs, [self.index], [rows.view(x.dtype).reshape(x.shape)])

    def _values(self, points: Sequence[Arrays]) -> list[np.ndarray]:
        """Where there are bounds, a point at which the function raises gives NaN."""
        try:
            return [self._joined(outputs) for outputs, _ in self.job.evaluate(points, self.shapes)]
        except Exception as error:
            if self.bounds is None:
                raise
            self.errors.append(error)
        if len(points) == 1:
            return [np.full_like(self.center, np.nan)]
        return [self._values([point])[0] for point in points]

    def _through(self, shifts: _Shifts, ends: np.ndarray, values: np.ndarray) -> _Quotients:
        """The slope at the center, of the line or parabola through it and the ends."""
        lengths, is_moved = shifts.lengths, shifts.lengths.any(-1, keepdims=True)
        with np.errstate(all="ignore"):
            moves = ends - shifts.starts.astype(np.float64)
            offsets = (moves * lengths).sum(-1, keepdims=True) / (lengths**2).sum(-1, keepdims=True)
            chords = np.where(is_moved, (values - self.center) / offsets, 0)
            directions = np.where(is_moved, moves / offsets, 0)
            if self.points == 1:
                return _Quotients(chords[0], np.array(np.inf), abs(offsets[0]), directions[0])
            blend = np.where(is_moved, offsets[0] / (offsets[0] - offsets[1]), 0)
            slopes, moved = (each[0] + blend * (each[1] - each[0]) for each in (chords, directions))
            return _Quotients(slopes, abs(chords[1] - chords[0]), abs(offsets[0]), moved)

    def _joined(self, outputs: Arrays) -> np.ndarray:
        pairs = zip(outputs, self.shapes.outputs, strict=True)
        flat = [y.reshape((*self.shapes.batch, math.prod(core))) for y, core in pairs]
        return np.concatenate(flat, -1, dtype=np.result_type(*flat, np.float64))


def _taken(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.moveaxis(rows[..., places], -2, 0)


def _room(shifts: _Shifts, side: int, bounds: np.ndarray) -> np.ndarray:
    """For each row, the multiple of its shift that reaches a bound on that side."""
    lower, upper = (_taken(each, shifts.places) for each in bounds)
    with np.errstate(all="ignore"):
        gaps = np.where(side * shifts.lengths > 0, upper, lower) - shifts.starts
        room = np.where(shifts.lengths == 0, np.inf, abs(gaps / shifts.lengths))
    return (1 - 1e-9) * room.min(-1, keepdims=True)  # Rounding must not carry a point across.


def real_rows(x: np.ndarray, core: Shape) -> np.ndarray:
    """Flattens the core axes into one real axis, in which a complex entry takes two places."""
    rows = np.ascontiguousarray(x).reshape((*x.shape[: x.ndim - len(core)], math.prod(core)))
    return rows.view(np.finfo(x.dtype).dtype)


def within_bounds(moved: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Clips `moved`, a changed copy of `x`, to the bounds that a waiting solver has on `x`."""
    bounds = _bounds_on(x) if x.dtype.kind == "f" else None
    return moved if bounds is None else np.clip(moved, *bounds).astype(x.dtype)


def _bounds_on(rows: np.ndarray) -> np.ndarray | None:
    """The lower and upper bounds, if a solver with bounds is waiting.

    An entry has those of each unknown that it equals. A chance match only makes a difference one-sided.
    """
    known = next((each.bounded for each in reversed(callers()) if each.bounded), None)
    if known is None:
        return None
    values, places = np.unique(rows, return_inverse=True)
    point, lower, upper = (each[np.isin(known[0], values)] for each in known)
    bounds, owners = np.full((values.size, 2), [-np.inf, np.inf]).T, np.searchsorted(values, point)
    np.maximum.at(bounds[0], owners, lower)
    np.minimum.at(bounds[1], owners, upper)
    return bounds[:, places.reshape(rows.shape)]
