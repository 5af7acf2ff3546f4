"""Compares gradients with finite differences."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.core.op import Op, declaration_of
from multigrad.engine.plugin import plugin
from multigrad.engine.tensors import as_tensors, is_float
from multigrad.transforms.reverse import vjp

_ENTRYWISE_LIMIT = 128  # Larger inputs are checked along random directions.
_DIRECTIONS = 4
_STEPS = 2.0 ** -np.arange(4, 28)


def gradcheck(
    f: Callable[..., Any],
    *args: Any,
    order: int = 1,
    rtol: float | None = None,
    seed: int = 0,
    atol: float = 0.0,
) -> None:
    """Raises an `AssertionError` unless the gradients of `f` at `args` match finite differences.

    The check runs in float64 if `f` accepts it, and otherwise in the arguments' dtype.

    Args:
        f: An op or any other function of tensors.
        *args: Where to check. Integer and boolean arguments are held fixed.
        order: The highest derivative to check.
        rtol: The allowed relative error. Defaults to 1e-5 in float64 and 2e-3 in float32.
        seed: Seeds the random weights on the outputs, and the directions for large inputs.
        atol: An error in a slope that is always allowed, such as what a solver's tolerance leaves.

    Example:
        >>> mg.gradcheck(ops.softplus, np.array([-1.0, 0.5]), order=2)
    """
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"gradcheck's `order` must be a positive integer, not {order!r}.")
    if not (isinstance(atol, numbers.Real) and float(atol) >= 0):
        raise ValueError(f"gradcheck's `atol` must be a number from 0, not {atol!r}.")
    leaves, structure = nests.flatten(args)
    names = declaration_of(f).inputs if isinstance(f, Op) else ()
    roots = [*names, *(f"argument {index}" for index in range(len(names), len(args)))]
    paths = [path for pair in zip(structure[2], roots, strict=False) for path in nests.paths(*pair)]
    tensors = as_tensors(leaves, lambda index: f"gradcheck's {paths[index]}")
    varied = [index for index, tensor in enumerate(tensors) if is_float(ops.dtype(tensor))]
    if not varied:
        raise ValueError("gradcheck needs at least one float argument to differentiate by.")

    def flat(*values: Any) -> list[Any]:
        filled = nests.replaced(tensors, varied, values)
        outputs = nests.flatten(f(*nests.unflatten(structure, filled)))[0]
        return [output for output in outputs if is_float(ops.dtype(output))]

    point = [_to_numpy(tensors[index]) for index in varied]
    dtypes = [ops.dtype(tensors[index]) for index in varied]
    random = np.random.default_rng(seed)
    with plugin().full_precision(), _best_precision(flat, point, dtypes) as dtypes:
        function = flat
        for level in range(1, order + 1):
            probe = _Probe(function, point, dtypes, random, rtol, atol)
            title = "gradient" if level == 1 else f"derivative of order {level}"
            for position, index in enumerate(varied):
                probe.check(position, f"The {title} of {getattr(f, '__name__', f)}", paths[index])
            function = probe.gradient


@contextlib.contextmanager
def _best_precision(
    function: Callable[..., list[Any]], point: Sequence[np.ndarray], dtypes: list[str]
) -> Iterator[list[str]]:
    with plugin().float64():
        try:
            outputs, pull = vjp(function, *[ops.convert_to_tensor(x, "float64") for x in point])
            pull([ops.ones_like(output) for output in outputs])
            works = all(ops.dtype(output) == "float64" for output in outputs)
        except Exception:  # Float32 weights, say. A real fault shows again below.
            works = False
        if works:
            yield ["float64"] * len(point)
            return
    yield dtypes


@dataclasses.dataclass
class _Slope:
    claimed: float
    measured: float
    allowed: float

    @property
    def excess(self) -> float:
        difference = abs(self.claimed - self.measured)
        return difference / max(self.allowed, 1e-300) if np.isfinite(difference) else np.inf


class _Probe:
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
        self.function, self.point, self.dtypes, self.random = function, point, dtypes, random
        try:  # Eagerly, some engines compile each loop again at each of the many evaluations.
            self.evaluate = plugin().compile(function)
            outputs = self.evaluate(*self._tensors(point))
        except Exception:
            self.evaluate = function
            outputs = function(*self._tensors(point))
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
        values = np.concatenate([_to_numpy(y).ravel() for y in outputs])
        self.largest = float(np.max(np.abs(values), where=np.isfinite(values), initial=0))
        self.claimed = [_to_numpy(each) for each in self.gradient(*self._tensors(point))]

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
            outputs = map(_to_numpy, self.evaluate(*self._tensors(point)))
            values.append(sum(np.sum(w * y) for w, y in zip(self.weights, outputs, strict=True)))
        with np.errstate(all="ignore"):  # They multiply noise by √924, about 30. This is 3σ.
            return float(np.nan_to_num(np.median(np.abs(np.diff(values, 6))) / 7, posinf=0))

    def _difference(self, position: int, direction: np.ndarray, step: float) -> tuple[float, float]:
        """A central difference, and the part of it that rounding could explain."""
        sides = []
        for sign in (1, -1):
            point = list(self.point)
            point[position] = point[position] + sign * step * direction
            sides.append([_to_numpy(y) for y in self.evaluate(*self._tensors(point))])
        change = noise = 0.0
        with np.errstate(all="ignore"):
            for weight, above, below in zip(self.weights, *sides, strict=True):
                moved = above != below
                change += np.sum((weight * (above - below))[moved])
                noise += np.sum(np.square(weight * above)[moved])
        return float(change) / (2 * step), max(
            self.epsilon * float(np.sqrt(noise)), self.noise
        ) / step

    def _tensors(self, point: Sequence[np.ndarray]) -> list[Any]:
        pairs = zip(point, self.dtypes, strict=True)
        return [ops.convert_to_tensor(np.asarray(x), dtype) for x, dtype in pairs]


def _to_numpy(tensor: Any) -> np.ndarray:
    return np.array(ops.convert_to_numpy(tensor), np.float64)
