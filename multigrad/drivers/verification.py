"""Verifies a point where a gradient method would stop.

A method stalls in a narrow valley, or on a kink. The gradient there points across the valley, and a
step along the valley is either lost in rounding or climbs its wall. So `lowest_near` uses nothing that
the method has learned. It measures the curvature along conjugate directions, which come steepest first,
by differences of gradients. After a step along one, it descends the steeper ones again.

On a saddle or a plateau the gradient promises nothing, so `off_level` looks for a direction of
negative curvature, and tries long moves of each entry that has next to no effect.

Where several kinks meet, curvature says nothing, and `is_stuck_on_kink` decides. Where a line search
has failed, `is_gradient_true` tells rounding from a wrong gradient.
"""

from typing import NamedTuple

import numpy as np
from multigrad.drivers.objective import Objective
from multigrad.optimizers.methods.box import inside, projected

_MOST_DIRECTIONS = 20
_MOST_TRIALS = 8  # Along one direction, each a quarter as long as the last.
_MOST_CORRECTIONS = 3
_MOST_IDLE = 8  # The entries to move across a plateau.
_MOST_SIDES = 60  # The gradients to collect around a kink.
_KEPT_ENTRIES = 2**25  # With very many unknowns, fewer directions or gradients are kept.


class Point(NamedTuple):
    x: np.ndarray
    loss: float
    gradient: np.ndarray


class _Axis(NamedTuple):
    """A short move, and how it changed the gradient. That change is orthogonal to all earlier moves."""

    move: np.ndarray
    change: np.ndarray


def lowest_near(objective: Objective, start: Point, least_gain: float) -> Point:
    """The lowest point that the search finds. It follows no direction that promises less than the gain."""
    # Rounding is relative to each entry's size, but an entry near 0 may have far to go.
    sizes, best = np.abs(start.x, dtype=np.float64), start
    with np.errstate(all="ignore"):
        for scale in [sizes, np.maximum(sizes, 1)] if sizes.min() < 0.1 else [sizes]:
            best = _Search(objective, best, scale, least_gain).run()
    return best if best.loss < start.loss - least_gain else off_level(objective, best, least_gain)


def off_level(objective: Objective, start: Point, least_gain: float) -> Point:
    """Returns a lower point if `start` is on a saddle or a plateau, and otherwise one that is as high."""
    scale = np.maximum(np.abs(start.x), 1, dtype=np.float64)
    with np.errstate(all="ignore"):
        best = _Search(objective, start, scale, least_gain).off_saddle()
        if best.loss < start.loss - least_gain:
            return best
        return _Search(objective, start, scale, least_gain).off_plateau()


def is_stuck_on_kink(objective: Objective, point: Point, least_gain: float) -> bool:
    """Whether the gradient jumps here, and no blend of the gradients around is found to vanish.

    Such a blend marks a minimum. Each new gradient is taken downhill of the shortest blend (Wolfe, 1975).
    """
    sizes, radius = np.maximum(np.abs(point.x), 1, dtype=np.float64), objective.epsilon**0.5

    def scaled(gradient: np.ndarray) -> np.ndarray:
        return sizes * projected(objective.box, point.x, gradient)

    def downhill_of(slope: np.ndarray, distance: float) -> np.ndarray:
        x = point.x - sizes * slope * (distance / np.abs(slope).max())
        return scaled(_evaluate(objective, x).gradient)

    here = scaled(point.gradient)
    if np.abs(here).sum() <= least_gain:
        return False
    with np.errstate(all="ignore"):
        near, far = downhill_of(here, radius / 8), downhill_of(here, radius)
        if not np.linalg.norm(near - here) > np.linalg.norm(far - here) / 2:
            return False
        sides, negligible = [here, far], least_gain + radius * np.abs(here).sum()
        while len(sides) < _that_fit(_MOST_SIDES, point.x) and np.isfinite(sides[-1]).all():
            if np.abs(blend := _shortest_blend(np.array(sides))).sum() <= negligible:
                return False
            sides.append(downhill_of(blend, radius))
            if sides[-1] @ blend > 0.9 * (blend @ blend):
                break  # It is still downhill there.
    return True


def is_gradient_true(objective: Objective, point: Point) -> bool:
    """Whether the gradients explain the change of the loss, over a way long enough to dwarf rounding."""
    sizes = np.maximum(np.abs(point.x), 1, dtype=np.float64)
    slope = sizes * projected(objective.box, point.x, point.gradient)
    with np.errstate(all="ignore"):
        step = sizes * objective.epsilon**0.5 * (slope / np.abs(slope).max())
        far = _evaluate(objective, point.x - step)
        expected = (far.x.astype(np.float64) - point.x) @ (far.gradient + point.gradient) / 2
        return bool(abs(far.loss - point.loss - expected) < abs(expected) / 10)


def _that_fit(most: int, vector: np.ndarray) -> int:
    return min(most, max(3, _KEPT_ENTRIES // vector.size))


def _shortest_blend(rows: np.ndarray) -> np.ndarray:
    """The point of the rows' convex hull that is nearest to 0."""
    from scipy import optimize  # Here, as it is slow to load.

    factor = np.linalg.qr(rows.T / np.abs(rows).max(), mode="r")
    with_sum = np.vstack([factor, np.ones(len(rows))])
    shares = optimize.nnls(with_sum, np.eye(len(with_sum))[-1], maxiter=100 * len(rows))[0]
    return shares @ rows / shares.sum()


def _evaluate(objective: Objective, x: np.ndarray) -> Point:
    """Evaluates the nearest point that the objective takes. What is not finite counts as infinitely high."""
    x = objective.rounded(inside(objective.box, x.astype(objective.start.dtype)))
    if np.isfinite(x).all():
        loss, gradient = objective(x)
        if np.isfinite(loss) and np.isfinite(gradient).all():
            return Point(x, loss, gradient.copy())
    return Point(x, np.inf, np.full_like(x, np.nan))


class _Search:
    """Searches for a lower point. Each entry moves by at most its `scale` at a time, so 0 holds it still."""

    def __init__(
        self, objective: Objective, start: Point, scale: np.ndarray, least_gain: float
    ) -> None:
        self.objective, self.best, self.least_gain = objective, start, least_gain
        box = objective.box
        self.scale = scale if box is None else scale * ~box.holds_back(start.x, start.gradient)
        self.axes: list[_Axis] = []
        self.most_axes = min(int(np.count_nonzero(self.scale)), _that_fit(_MOST_DIRECTIONS, scale))

    def run(self) -> Point:
        for _ in range(self.most_axes):
            slope = self._split(self.best.gradient)[1]
            if not np.abs(slope) @ self.scale > self.least_gain:
                break  # Were the loss convex, no such move could gain that much.
            axis = self._measure(-(self.scale**2) * slope)
            fall, curvature = -(axis.move @ slope), axis.move @ axis.change
            if not (fall and np.isfinite(fall + curvature)):
                break
            length = 1 / self._size(axis.move)
            if curvature > 0:
                length = min(length, abs(fall) / curvature)
            self._follow(np.sign(fall) * length * axis.move, abs(fall) * length)
            if curvature:
                self.axes.append(axis)
        return self.best

    def off_saddle(self) -> Point:
        """Looks for negative curvature, along conjugate directions from a random slope.

        That slope shares no symmetry of the loss or the start. The directions can't cancel its part along a
        negative curvature without meeting one.
        """
        push = self._random() / self.scale
        for _ in range(self.most_axes):
            rest = self._split(push)[1]
            if not np.linalg.norm(self.scale * rest) > 1e-3:  # Each part started near 1.
                break
            axis = self._measure(self.scale**2 * rest)
            if not (curvature := axis.move @ axis.change) > 0:
                length = np.copysign(1 / self._size(axis.move), -axis.move @ self.best.gradient)
                self._follow(length * axis.move, -curvature * length**2 / 2)
                break
            self.axes.append(axis)
        return self.best

    def off_plateau(self) -> Point:
        """Halves or doubles each entry that has next to no effect, as a huge k has in exp(−kt).

        The tiny slope of such an entry still tells which way to go.
        """
        start = self.best
        if not (may_move := (self.scale > 0) & (start.gradient != 0) & (start.x != 0)).any():
            return start
        axis = self._measure(self.scale * self._random())
        effects = np.where(may_move, self.scale * abs(axis.change) / self._size(axis.move), np.inf)
        count = np.count_nonzero(effects**2 < self.least_gain * abs(start.loss))
        for entry in np.argsort(effects)[: min(count, _MOST_IDLE)]:
            x, is_too_large = start.x.copy(), start.x[entry] * np.sign(start.gradient[entry]) > 0
            for _ in range(_MOST_TRIALS):
                x[entry] *= 0.5 if is_too_large else 2
                point = _evaluate(self.objective, x.copy())
                if point.loss < start.loss - self.least_gain:
                    return point
                if point.loss > start.loss + self.least_gain:
                    break
        return start

    def _random(self) -> np.ndarray:
        """Returns the same normal draw at each call, so that a run repeats."""
        return np.random.default_rng(0).normal(size=self.scale.size)

    def _split(self, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Newton's step along the known axes, and the gradient that it would leave."""
        step, rest = np.zeros_like(self.scale), np.where(self.scale, gradient, 0).astype(np.float64)
        for move, change in self.axes:
            share = (move @ rest) / (move @ change)
            step, rest = step - share * move, rest - share * change
        return step, rest

    def _measure(self, direction: np.ndarray) -> _Axis:
        for move, change in self.axes:
            direction = direction - move * (change @ direction) / (move @ change)
        length = 2 * self.objective.epsilon**0.5 / self._size(direction)
        near = _evaluate(self.objective, self.best.x + length * direction)
        back, change = self._split(near.gradient.astype(np.float64) - self.best.gradient)
        return _Axis(near.x.astype(np.float64) - self.best.x + back, change)

    def _follow(self, step: np.ndarray, promise: float) -> None:
        start = self.best
        on_floor = start.x + self._split(start.gradient)[0]
        for _ in range(_MOST_TRIALS):
            if not promise > self.least_gain:
                return
            point = self._settled(_evaluate(self.objective, on_floor + step))
            if point.loss < self.best.loss:
                self.best = point
            if point.loss < start.loss - promise / 10:
                return
            step, promise = step / 4, promise / 4

    def _settled(self, point: Point) -> Point:
        """The point, moved back down to the valley's floor."""
        for _ in range(_MOST_CORRECTIONS):
            step = self._split(point.gradient)[0]
            if not -(step @ point.gradient) > self.least_gain:
                break
            if not (lower := _evaluate(self.objective, point.x + step)).loss < point.loss:
                break
            point = lower
        return point

    def _size(self, move: np.ndarray) -> float:
        return np.max(np.abs(move) / self.scale, where=self.scale > 0, initial=0)
