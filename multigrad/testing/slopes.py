"""Measures slopes by finite differences, and judges a gradient against them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.transforms.gradients import vjp

_ENTRYWISE_LIMIT = 128  # Larger inputs are checked along random directions.
_DIRECTIONS = 4
_STEPS = 2.0 ** -np.arange(4, 28)


@dataclasses.dataclass
class _Slope:
    claimed: float
    measured: float
    allowed: float

    @property
    def excess(self) -> float:
        difference = abs(self.claimed - self.measured)
        return difference / max(self.allowed, 1e-300) if np.isfinite(difference) else np.inf


class Probe:
    """Studies the scalar `sum(weights * function(point))`, for random weights."""

    def __init__(
        self,
        function: Callable[..., list[Any]],
        point: Sequence[np.ndarray],
        dtypes: Sequence[str],
        random: np.random.Generator,
        rtol: float | None,
        atol: float,
    ) -> None:
        self.atol, self.noise = atol, 0.0
        # For each input: the error that `check` let pass, in all.
        self.allowed = [0.0] * len(point)
        self.function, self.point, self.dtypes, self.random = function, point, dtypes, random
        try:  # Eagerly, some engines compile each loop again at each of the many evaluations.
            self.evaluate = plugin().compile(function)
            outputs = self.evaluate(*self.tensors(point))
        except Exception:
            self.evaluate = function
            outputs = function(*self.tensors(point))
        kinds = {*dtypes, *map(ops.dtype, outputs)}
        if not outputs or not kinds <= {"float32", "float64"}:
            raise ValueError(
                f"gradcheck needs float32 or float64 inputs and outputs, and found {sorted(kinds)} "
                f"with {len(outputs)} float output(s). Run it without mixed precision."
            )
        self.epsilon = max(float(np.finfo(kind).eps) for kind in kinds)
        self.rtol = rtol if rtol is not None else 2e-3 if "float32" in kinds else 1e-5
        # Weights of size near 1 let every output count. Signs catch a rule that mishandles dy.
        shapes = [tuple(y.shape) for y in outputs]
        self.weights = [random.uniform(0.5, 1.5, s) * random.choice([-1, 1], s) for s in shapes]
        self.unit = 1.0
        if sum(np.size(weight) for weight in self.weights) == 1:
            self.unit = -1.25  # Divided out in messages, which then show the plain derivative.
            self.weights = [np.full(shape, self.unit) for shape in shapes]
        values = np.concatenate([to_numpy(y).ravel() for y in outputs])
        self.largest = float(np.max(np.abs(values), where=np.isfinite(values), initial=0))
        self.claimed = [to_numpy(each) for each in self.gradient(*self.tensors(point))]

    def gradient(self, *tensors: Any) -> list[Any]:
        return list(vjp(self.function, *tensors)[1](self.weights))

    def check(self, position: int, title: str, path: str) -> None:
        x = self.point[position]
        if x.size <= _ENTRYWISE_LIMIT:
            directions = np.eye(x.size)
        else:
            directions = self.random.choice([-1.0, 1.0], (_DIRECTIONS, x.size))
        slopes = [self._slope(position, direction) for direction in directions]
        if any(slope.excess > 1 for slope in slopes):  # The function may be rougher than its dtype.
            worst_direction = directions[np.argmax([slope.excess for slope in slopes])]
            self.noise = self._measure_noise(position, worst_direction.reshape(x.shape))
            slopes = [self._slope(position, direction) for direction in directions]
        if all(slope.excess <= 1 for slope in slopes):
            self._require_resolution(slopes, title, path)
            self.allowed[position] = sum(slope.allowed for slope in slopes)
            return
        direction = directions[np.argmax([slope.excess for slope in slopes])]
        while len(entries := np.flatnonzero(direction)) > 1:  # Halve down to one entry.
            lower = direction * (np.arange(x.size) < entries[len(entries) // 2])
            halves = (lower, direction - lower)
            direction = max(halves, key=lambda half: self._slope(position, half).excess)
        worst = self._slope(position, np.abs(direction))
        entry = [int(axis) for axis in np.unravel_index(entries[0], x.shape)]
        if not np.isfinite(worst.measured):
            raise AssertionError(
                f"{title} can't be checked for {path!r}: around the entry {entry} the function is "
                "not finite. Choose a point further inside its domain."
            )
        steepest = max(float(np.abs(each).max(initial=0)) for each in self.claimed)
        if (gap := abs(worst.claimed - worst.measured)) <= min(self.rtol, 1e-4) * max(
            steepest, self.largest
        ):
            raise AssertionError(
                f"{title} can't be checked for {path!r}: at the entry {entry} the backward gives "
                f"{worst.claimed / self.unit:.3g} and finite differences give "
                f"{worst.measured / self.unit:.3g}, both tiny beside the function or its other slopes. "
                f"If a solver's tolerance explains that, pass `atol={10 * gap:.0e}`."
            )
        raise AssertionError(
            f"{title} is wrong for {path!r}. At the worst entry, {entry}, the backward gives "
            f"{worst.claimed / self.unit:.7g} and finite differences give {worst.measured / self.unit:.7g} "
            f"({self.dtypes[position]}; several outputs are summed with random weights)."
        )

    def _require_resolution(self, slopes: Sequence[_Slope], title: str, path: str) -> None:
        size = max((abs(slope.claimed) for slope in slopes), default=0.0)
        blur = min((slope.allowed for slope in slopes), default=0.0)
        if size > self.epsilon**0.5 and blur > max(0.009, 2 * self.rtol) * size + 2 * self.atol:
            raise AssertionError(
                f"{title} can't be checked for {path!r}: finite differences are only good to "
                f"{blur:.2g} here, against a gradient of {size:.2g}. Choose a smoother point, or "
                "let the function run in float64."
            )

    def _slope(self, position: int, direction: np.ndarray) -> _Slope:
        """Tries ever smaller steps, and keeps the extrapolation that moved least."""
        x, gradient = self.point[position], self.claimed[position]
        direction = direction.reshape(x.shape)
        scale = float(np.max(np.maximum(np.abs(x), 1.0), where=direction != 0, initial=1.0))
        terms = gradient[direction != 0] * direction[direction != 0]
        claimed, size = float(terms.sum()), float(np.linalg.norm(terms))
        best, best_error, coarse, previous = np.nan, np.inf, np.nan, np.nan
        for step in _STEPS[64 * self.epsilon < _STEPS] * 2.0 ** np.floor(np.log2(scale)):
            fine, rounding = self._difference(position, direction, step)
            estimate = (4 * fine - coarse) / 3
            error = abs(estimate - previous) + rounding
            if error < best_error:
                best, best_error = estimate, error
            if best_error <= 0.1 * self.rtol * abs(best) or rounding > best_error:
                break
            coarse, previous = fine, estimate
        steepest = float(np.max(np.abs(gradient), where=np.isfinite(gradient), initial=0))
        floor = 10 * self.epsilon * steepest
        if steepest == 0:  # A solver's answer keeps a trace of its start, which has no gradient.
            floor = 1e-3 * self.rtol * max(np.abs(each).max(initial=0) for each in self.claimed)
        if best == 0:  # No output moved, so the slope is anywhere below what rounding hides.
            floor += self.epsilon * self.largest / (_STEPS[2] * scale)
        return _Slope(
            claimed,
            best,
            self.rtol * size
            + 2 * best_error
            + floor
            + self.atol * float(np.abs(direction).sum()) * abs(self.unit),
        )

    def _measure_noise(self, position: int, direction: np.ndarray) -> float:
        """How far values stray from a smooth curve, as when part of a float64 function is float32.

        Sixth differences cancel a smooth function, and their median ignores a single kink.
        """
        values = []
        for offset in 1.234e-4 * np.arange(-15, 16):
            point = list(self.point)
            point[position] = point[position] * (1 + offset * direction) + 0.01 * offset * direction
            outputs = map(to_numpy, self.evaluate(*self.tensors(point)))
            values.append(sum(np.sum(w * y) for w, y in zip(self.weights, outputs, strict=True)))
        with np.errstate(all="ignore"):  # They multiply noise by √924, about 30. This is 3σ.
            return float(np.nan_to_num(np.median(np.abs(np.diff(values, 6))) / 7, posinf=0))

    def _difference(self, position: int, direction: np.ndarray, step: float) -> tuple[float, float]:
        """A central difference, and the part of it that rounding could explain."""
        sides = []
        for sign in (1, -1):
            point = list(self.point)
            point[position] = point[position] + sign * step * direction
            sides.append([to_numpy(y) for y in self.evaluate(*self.tensors(point))])
        change = noise = 0.0
        with np.errstate(all="ignore"):
            for weight, above, below in zip(self.weights, *sides, strict=True):
                moved = above != below
                change += np.sum((weight * (above - below))[moved])
                noise += np.sum(np.square(weight * above)[moved])
        return float(change) / (2 * step), max(
            self.epsilon * float(np.sqrt(noise)), self.noise
        ) / step

    def tensors(self, point: Sequence[np.ndarray]) -> list[Any]:
        pairs = zip(point, self.dtypes, strict=True)
        return [ops.convert_to_tensor(np.asarray(x), dtype) for x, dtype in pairs]


def to_numpy(tensor: Any) -> np.ndarray:
    return np.array(ops.convert_to_numpy(tensor), np.float64)
