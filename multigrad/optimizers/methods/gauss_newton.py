"""Levenberg-Marquardt, with geodesic acceleration and bounds. `LevenbergMarquardt` gives the equations."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
from multigrad.optimizers.methods.box import Box, inside
from multigrad.optimizers.methods.linear_systems import System, Triangle, form_for
from multigrad.optimizers.methods.method import State, StateView, Status, require_room

_FIRST_DAMPING = 1e-2  # Beside the diagonal of JᵀJ.
_COLLAPSE = 1e-4  # Of a column's squared norm in one step, beyond which the step is taken back.
_SHARPEST_BEND = 1.5  # |a|/|v|, beyond which a step is too long to trust.
_GOOD_GAIN = 0.75  # The share of its promised decrease with which a step needs no correction.
_MOST_RELIEF = 0.03
_MOST_PASSES = 10  # Of pinning entries to the bounds that they would cross.
_ROUNDING = 10  # In epsilons: the relative error that a computed value may have.


class Squares(Protocol):
    """The objective Σ residuals² + Σ ridge·x²."""

    ridge: np.ndarray | float
    epsilon: float  # Of the coarsest dtype in use, which is known after the first evaluation.

    def residuals(self, x: np.ndarray) -> np.ndarray: ...

    def jacobian(self, x: np.ndarray) -> Iterable[np.ndarray]:
        """Its rows, a block at a time."""

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """The point as the unknowns would store it."""


class _Point(NamedTuple):
    x: np.ndarray
    residuals: np.ndarray
    loss: float


class _Linear(NamedTuple):
    """A point, with the linear model around it. The gradient and the columns include the ridge."""

    x: np.ndarray
    residuals: np.ndarray
    loss: float
    system: System
    gradient: np.ndarray
    squared_norms: np.ndarray
    is_free: np.ndarray  # False where a bound holds an entry back.

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.gradient + self.squared_norms).all())


def initial_state(x: np.ndarray) -> State:
    """`damping` is 0 until the first step. `scale` holds the largest norm that each column has had."""
    return {"damping": np.zeros((), x.dtype), "scale": np.zeros_like(x)}


@dataclasses.dataclass
class Descent:
    """One run on one problem. It changes `arrays`, the optimizer's state, only with an accepted step."""

    label: str
    problem: Squares
    arrays: State
    box: Box | None
    is_scaled: bool
    max_matrix_bytes: float
    evaluations: int = 0
    jacobians: int = 0

    @property
    def rounding(self) -> float:
        return _ROUNDING * self.problem.epsilon

    def start(self, x: np.ndarray) -> None:
        self.state = StateView(self.arrays)
        point = self._evaluate(x)
        if not math.isfinite(point.loss):
            bad = np.flatnonzero(~np.isfinite(point.residuals))
            which = (
                f"residual {bad[0]} is {point.residuals[bad[0]]}"
                if bad.size
                else "the sum overflows"
            )
            raise ValueError(
                f"At the starting point the sum of squares is not finite: {which}. "
                f"{start_advice(self.box, x)}"
            )
        self.form, shape = form_for(point.residuals.size, x.size)
        require_room(self.label, shape, 8, self.max_matrix_bytes, "LBFGS")
        self.here = self._linearize(point)
        if not self.here.is_finite():
            raise ValueError(
                f"At the starting point the Jacobian is not finite. {start_advice(self.box, x)}"
            )

    def step(self) -> Status:
        """Raises the damping until a step lowers the loss, and takes that step."""
        scale = np.maximum(self.state.scale.astype(np.float64) ** 2, self.here.squared_norms)
        metric = np.where(scale > 0, scale, 1) if self.is_scaled else np.ones_like(scale)
        unit = float(np.max(self.here.squared_norms / metric))
        damping = max(self.state.damping or _FIRST_DAMPING * unit, self._least_damping() * unit)
        growth, may_be_too_damped = 2.0, True
        while damping < math.inf:
            v, solve = self._damped_step(damping * metric)
            promised = self._promise(v)
            is_lost = 0 <= promised <= self.problem.epsilon * self.here.loss or np.array_equal(
                self._shifted(v), self.here.x
            )
            if is_lost and may_be_too_damped and damping > 10 * self._least_damping() * unit:
                damping /= 10  # It may date from another problem.
                continue
            if is_lost:
                break
            evaluations = self.evaluations
            trial = self._try(v, solve, promised, metric) if promised > 0 else None
            if trial is not None and trial.loss < self.here.loss:
                new = self._linearize(trial)
                if not new.is_finite():
                    new = self._just_inside(new)
                if new.is_finite() and not self._loses_an_unknown(new):
                    self.state.damping = damping * _relief(
                        (self.here.loss - new.loss) / promised, self.evaluations > evaluations + 1
                    )
                    # A column on a bound may be far larger than it will be once it has left.
                    kept = np.where(_on_bound(self.box, self.here.x), self.state.scale, scale**0.5)
                    self.state.scale, self.here = kept, new
                    return Status.RUNNING
            damping, growth, may_be_too_damped = damping * growth, growth * 2, False
        return Status.PRECISION_FLOOR if self._is_flat(scale) else Status.FAILED

    def is_converged(self) -> bool:
        """Whether an undamped step would change the loss, or else each entry, only by rounding.

        Each entry is judged by its own size, so a large one can't hide that a small one is wrong.
        """
        x, norms = self.here.x, self.here.squared_norms
        least_gain = self.rounding * self.here.loss
        moves, gains = self._single_steps(norms)
        if gains.max() > least_gain and norms @ moves**2 > x.size**2 * self._squared_noise():
            return False  # One entry alone could do better, so the solve can be spared.
        damping = self._least_damping() * np.where(norms > 0, norms, 1)
        v = self._solve(damping, self.here.is_free, np.zeros_like(norms))[0]
        return bool(self._promise(v) <= least_gain or (abs(v) <= self.rounding * abs(x)).all())

    def covariance(self) -> np.ndarray:
        rows, unknowns = self.here.residuals.size, self.here.x.size
        system, inverse = self.here.system, None
        if rows > unknowns:
            if not isinstance(system, Triangle):
                system = Triangle(system.blocks, self.here.residuals, unknowns)
            inverse = system.inverse_normal(self.rounding)
        if inverse is None:
            return np.broadcast_to(np.inf, (unknowns, unknowns))
        return self.here.loss / (rows - unknowns) * inverse

    def _evaluate(self, x: np.ndarray) -> _Point:
        self.evaluations += 1
        residuals = np.asarray(self.problem.residuals(x), np.float64)
        penalty = np.sum(self.problem.ridge * x.astype(np.float64) ** 2)
        return _Point(x, residuals, float(residuals @ residuals + penalty))

    def _linearize(self, point: _Point) -> _Linear:
        def blocks() -> Iterable[np.ndarray]:
            self.jacobians += 1
            return self.problem.jacobian(point.x)

        system, ridge = self.form(blocks, point.residuals, point.x.size), self.problem.ridge
        gradient = 2 * (system.gradient + ridge * point.x)
        is_free = (
            np.ones(point.x.size, bool)
            if self.box is None
            else ~self.box.holds_back(point.x, gradient)
        )
        return _Linear(*point, system, gradient, system.squared_norms + ridge, is_free)

    def _just_inside(self, new: _Linear) -> _Linear:
        """The Jacobian may be infinite on a bound, as that of √x is at 0, and finite just inside it.

        If the descent presses on the bounds that `new` has just reached, they are moved in that far.
        """
        x, box = self.here.x, self.box
        arrived = _on_bound(box, new.x) & (new.x != x)
        if box is None or not arrived.any():
            return new
        epsilon = self.problem.epsilon
        gap = epsilon * np.maximum(abs(new.x), epsilon * abs(x - new.x))
        inner = self.problem.rounded((new.x + arrived * np.sign(x - new.x) * gap).astype(x.dtype))
        near = self._linearize(self._evaluate(inner))
        tighter = Box(
            np.where(arrived & (new.x < x), inner, box.lower),
            np.where(arrived & (new.x > x), inner, box.upper),
        )
        is_held = tighter.holds_back(inner, near.gradient)
        if not (near.is_finite() and near.loss < self.here.loss and is_held[arrived].all()):
            return new
        self.box = tighter
        return near._replace(is_free=~is_held)

    def _loses_an_unknown(self, new: _Linear) -> bool:
        """A long step can leave an unknown where it no longer matters, as in exp(−kt) with a huge k."""
        here = self.here
        if self.form is not Triangle or any(_on_bound(self.box, x).any() for x in (here.x, new.x)):
            return False  # A network can spare a weight, and an unknown on a bound may silence another.
        return bool(
            (
                new.squared_norms < _COLLAPSE * here.squared_norms * min(1, new.loss / here.loss)
            ).any()
        )

    def _damped_step(self, damping: np.ndarray) -> tuple[np.ndarray, Callable[..., np.ndarray]]:
        """An entry that would cross a bound stops on it, and the others are solved for again."""
        x, free, pinned = self.here.x, self.here.is_free, np.zeros_like(damping)
        v, solve = self._solve(damping, free, pinned)
        for _ in range(_MOST_PASSES if self.box else 0):
            allowed = inside(self.box, x + v)
            crosses = free & (allowed != x + v) & np.isfinite(v)
            if not crosses.any():
                break
            free, pinned = free & ~crosses, np.where(crosses, allowed - x, pinned)
            v, solve = self._solve(damping, free, pinned)
        return v if self.box is None else self.box.clip(x + v) - x, solve

    def _solve(
        self, damping: np.ndarray, free: np.ndarray, pinned: np.ndarray
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The step, and the solver for other right sides. A ridge is damping about another center."""
        system, total = self.here.system, damping + self.problem.ridge
        solve_free = system.solver(total, free) if free.any() else lambda _: np.zeros(0)

        def solve(right_side: np.ndarray) -> np.ndarray:
            v = np.zeros_like(total)
            v[free] = solve_free(right_side)
            return v

        center = np.where(free, -self.problem.ridge * self.here.x / total, pinned)
        return center + solve(system.right_side + system.image(center)), solve

    def _try(
        self, v: np.ndarray, solve: Callable[..., np.ndarray], promised: float, metric: np.ndarray
    ) -> _Point | None:
        """The plain step also measures how the residuals bend along it, which gives the acceleration."""
        plain, system = self._evaluate(self._shifted(v)), self.here.system
        if not math.isfinite(plain.loss):
            return None
        is_good = self.here.loss - plain.loss >= _GOOD_GAIN * promised
        is_rounding = system.squared_length(v) <= self._squared_noise()
        if is_rounding or (is_good and not system.is_kept):
            return plain
        bend = system.reduce(plain.residuals - self.here.residuals) - system.image(v)
        acceleration = solve(2 * bend)
        if not metric @ acceleration**2 <= _SHARPEST_BEND**2 * (metric @ v**2):
            return None
        if is_good:
            return plain
        curved = self._evaluate(self._shifted(v + acceleration / 2))
        return curved if curved.loss < plain.loss else plain

    def _shifted(self, v: np.ndarray) -> np.ndarray:
        x = self.here.x
        return self.problem.rounded(inside(self.box, (x + v).astype(x.dtype)))

    def _promise(self, v: np.ndarray) -> float:
        """How much the linear model says that the loss will fall."""
        return -float(
            self.here.gradient @ v
            + self.here.system.squared_length(v)
            + np.sum(self.problem.ridge * v * v)
        )

    def _least_damping(self) -> float:
        return max(self.form.least_damping, (4 * self.problem.epsilon) ** 2)

    def _squared_noise(self) -> float:
        """How far rounding may move the residuals, all together. It grows with the terms in them."""
        return float(
            self.here.squared_norms @ (self.rounding * self.here.x.astype(np.float64)) ** 2
        )

    def _single_steps(self, squared_norms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each entry, the best move if the others stay, and how much that should lower the loss."""
        x, slopes = self.here.x, self.here.gradient / 2
        moves = -slopes / np.where(squared_norms > 0, squared_norms, 1)
        if self.box is not None:
            moves = np.clip(moves, self.box.lower - x, self.box.upper - x)
        return moves, -moves * (2 * slopes + squared_norms * moves)

    def _is_flat(self, scale: np.ndarray) -> bool:
        """Asked when no step helps. If one entry alone should help clearly, the Jacobian is wrong.

        An entry is excused by the rounding in the residuals that it affects, and in no others.
        """
        moves, gains = self._single_steps(scale)
        if not (should_help := gains > self.problem.epsilon**0.5 * self.here.loss).any():
            return True
        errors = self.rounding * abs(self.here.x.astype(np.float64))
        noise = self.here.system.gradient_error(errors) + self.problem.ridge * errors
        return bool((scale * abs(moves) <= noise)[should_help].all())


def start_advice(box: Box | None, x: np.ndarray) -> str:
    """What to do about a value that is not finite at the start."""
    for entry in np.flatnonzero(_on_bound(box, x)):
        return (
            f"Entry {entry} starts on its bound, {x[entry]:g}, which is also where a start outside the "
            "bounds is moved. Start strictly inside them, or check the data."
        )
    return "Check the data and the starting point."


def _on_bound(box: Box | None, x: np.ndarray) -> np.ndarray:
    return np.zeros(x.shape, bool) if box is None else (x == box.lower) | (x == box.upper)


def _relief(gain: float, was_bent: bool) -> float:
    """The factor on the damping after a step that gained this share of its promise (Nielsen, 1999)."""
    return max(1 / 3 if was_bent else _MOST_RELIEF, 1 - (2 * gain - 1) ** 3)
