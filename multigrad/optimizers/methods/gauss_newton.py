"""Levenberg-Marquardt, with geodesic acceleration and bounds. `LevenbergMarquardt` gives the equations."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from multigrad.optimizers.methods.box import Box, inside
from multigrad.optimizers.methods.jacobian_gaps import Gaps
from multigrad.optimizers.methods.linear_model import ROUNDING, Evaluated, LinearModel
from multigrad.optimizers.methods.linear_systems import System, Triangle, form_for
from multigrad.optimizers.methods.method import State, StateView, Status, require_room
from multigrad.optimizers.methods.robust_losses import RobustLoss

_FIRST_DAMPING = 1e-2  # Beside the diagonal of JᵀJ.
_COLLAPSE = 1e-4  # Of a column's squared norm in one step, beyond which the step is taken back.
_SHARPEST_BEND = 1.5  # |a|/|v|, beyond which a step is too long to trust.
_GOOD_GAIN = 0.75  # The share of its promised decrease with which a step needs no correction.
_MOST_BENDS = 4  # Of one step, where a Jacobian costs far more than the residuals.
_MOST_RELIEF = 0.03
_MOST_SUSPECTS = 8  # The unknowns whose slopes are checked when no step helps.


class Squares(Protocol):
    """The objective Σ residuals² + Σ ridge·x²."""

    ridge: np.ndarray | float
    epsilon: float  # Of the coarsest dtype in use, which is known after the first evaluation.

    def residuals(self, x: np.ndarray) -> np.ndarray: ...

    def jacobian(self, x: np.ndarray) -> Iterable[np.ndarray]:
        """Yields the rows of the residuals' Jacobian, a block at a time."""

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """The point as the unknowns would store it."""

    def name_of(self, entry: int) -> str:
        """What a message calls that unknown."""


class _Candidate(NamedTuple):
    """The step for one damping, the solver for other right sides, and the fall that it promises."""

    damping: float
    v: np.ndarray
    solve: Callable[[np.ndarray], np.ndarray]
    promised: float


def form_that_fits(label: str, rows: int, unknowns: int, max_matrix_bytes: float) -> type[System]:
    form, shape = form_for(rows, unknowns)
    require_room(label, shape, 8, max_matrix_bytes, "LBFGS")
    return form


def initial_state(x: np.ndarray) -> State:
    """`damping` is 0 until the first step. `scale` holds what is remembered of each column's norm."""
    return {"damping": np.zeros((), x.dtype), "scale": np.zeros_like(x)}


@dataclasses.dataclass
class Descent:
    """One run of Levenberg-Marquardt. Only an accepted step changes `arrays`, the optimizer's state."""

    label: str
    problem: Squares
    arrays: State
    box: Box | None
    is_scaled: bool
    max_matrix_bytes: float
    robust: RobustLoss | None = None
    evaluations: int = 0
    jacobians: int = 0
    failure: str = ""  # Why no step helped, once `step` has failed.
    # What was wrong with the Jacobian at a lower point, in the last step.
    refused: str | None = None
    planned: LinearModel | None = None  # Where the next step goes.

    @property
    def rounding(self) -> float:
        return ROUNDING * self.problem.epsilon

    def start(self, x: np.ndarray) -> None:
        self.state = StateView(self.arrays)
        point = self._evaluate(x)
        if not math.isfinite(point.loss):
            bad = np.flatnonzero(~np.isfinite(point.raw))
            which = f"residual {bad[0]} is {point.raw[bad[0]]}" if bad.size else "the sum overflows"
            raise ValueError(
                f"At the starting point the sum of squares is not finite: {which}. "
                f"{start_advice(self.box, x)}"
            )
        self.form = form_that_fits(self.label, point.residuals.size, x.size, self.max_matrix_bytes)
        self.here, self.unit_loss = self._linearize(point), min(1, point.loss)
        if not self.here.is_finite():
            raise ValueError(
                f"At the starting point {self._not_finite(self.here)}. {start_advice(self.box, x)}"
            )

    def step(self) -> Status:
        """Takes a step that lowers the loss, if it finds one."""
        if self.planned is not None:
            self.here, self.planned, self.state.damping = self.planned, None, 0
            return Status.RUNNING
        here, self.refused = self.here, None
        scale = np.maximum(self.state.scale.astype(np.float64) ** 2, here.squared_norms)
        # By its column alone, a weak unknown would leap to where the linear model says nothing.
        cautious = np.maximum(scale, here.relative_metric())
        # Either precaution can hold an unknown still.
        is_held = self.is_scaled and (_COLLAPSE * cautious > here.squared_norms).any()
        if not (
            self._step_all(cautious, scale, self.state.damping)
            or (is_held and self._step_all(here.squared_norms, here.squared_norms, 0))
            or self._step_one()
        ):
            self.failure = self._obstacle(scale)
            return Status.FAILED if self.failure else Status.PRECISION_FLOOR
        # Towards a singular minimum of 0 at 0, the loss could otherwise creep down for ever.
        is_spent = 0.9 * here.loss < self.here.loss <= self.problem.epsilon**3 * self.unit_loss
        return Status.PRECISION_FLOOR if is_spent else Status.RUNNING

    def plan_move(self, x: np.ndarray) -> bool:
        """Makes `x` the next step, if it is lower and the descent can go on from there."""
        if (point := self._evaluate(x)).loss < self.here.loss:
            self.planned = self._with_finite_jacobian(point)
        return self.planned is not None

    def _step_all(self, norms: np.ndarray, scale: np.ndarray, first_damping: float) -> bool:
        """Tries one damping after another, times the squared `norms`. `scale` is for the next step."""
        metric = np.ones_like(scale)
        if self.is_scaled:  # An unknown with next to no effect would otherwise take a huge step.
            metric = np.where(scale > 0, np.maximum(norms, self.here.least_effect()), 1)
        for damping, v, solve, promised in self._candidates(metric, first_damping):
            evaluations = self.evaluations
            trial = self._try(v, solve, promised, metric) if promised > 0 else None
            if trial is None or not trial.loss < self.here.loss:
                continue
            was_bent = self.evaluations > evaluations + 1
            if (new := self._with_finite_jacobian(trial)) and not self._loses_an_unknown(new):
                gain = (self.here.loss - new.loss) / promised
                self.state.damping = damping * _relief(gain, was_bent)
                # A column on a bound may be far larger than it will be once it has left.
                kept = np.where(_on_bound(self.box, self.here.x), self.state.scale, scale**0.5)
                # Columns from a far start say little later on, so they fade with the residuals.
                self.state.scale, self.here = kept * (new.loss / self.here.loss) ** 0.5, new
                return True
        return False

    def _step_one(self) -> bool:
        """Moves one entry alone, which works where the others' columns spoil every joint step."""
        norms = self.here.squared_norms
        for entry, move in self.here.suspects(norms, self.box)[:_MOST_SUSPECTS]:
            if norms[entry] <= self.here.least_effect()[entry]:
                continue
            trial = self._moved(entry, move)
            if self._is_clearly_lower(trial) and (new := self._with_finite_jacobian(trial)):
                self.here = new
                return True
        return False

    def _with_finite_jacobian(self, point: Evaluated) -> LinearModel | None:
        if not (new := self._linearize(point)).is_finite():
            new = self._just_inside(new)
        if new.is_finite():
            return new
        if self._is_clearly_lower(point):
            self.refused = self._not_finite(new)
        return None

    def _is_clearly_lower(self, point: Evaluated) -> bool:
        return point.loss < (1 - self.problem.epsilon**0.5) * self.here.loss

    def _candidates(self, metric: np.ndarray, first_damping: float) -> Iterator[_Candidate]:
        """Yields ever shorter steps, until one is lost in rounding, and then steps longer than the first.

        The first damping may date from another problem, or be so high that rounding hides a step's gain.
        """
        unit = float(np.max(self.here.squared_norms / metric))
        least = self.here.least_damping() * unit

        def candidate(damping: float) -> _Candidate:
            v, solve = self.here.damped_step(damping * metric, self.box)
            return _Candidate(damping, v, solve, self.here.promise(v))

        longest = candidate(max(first_damping or _FIRST_DAMPING * unit, least))
        while self._is_lost(longest) and longest.damping > 10 * least:
            longest = candidate(longest.damping / 10)
        shorter, growth = longest, 2.0
        while not self._is_lost(shorter):
            yield shorter
            if not (damping := shorter.damping * growth) < math.inf:
                break
            shorter, growth = candidate(damping), growth * 2
        damping = longest.damping
        while (damping := damping / 10) > least:
            longer = candidate(damping)
            if longer.promised > 3 * longest.promised and not self._is_lost(longer):
                yield (longest := longer)

    def _is_lost(self, step: _Candidate) -> bool:
        is_slight = 0 <= step.promised <= self.problem.epsilon * self.here.loss
        return is_slight or np.array_equal(self._shifted(step.v), self.here.x)

    def is_converged(self) -> bool:
        """Whether an undamped step would change the loss, or else each entry, only by rounding.

        Each entry is judged by its own size, so a large one can't hide that a small one is wrong.
        """
        x, norms = self.here.x, self.here.squared_norms
        least_gain = self.rounding * self.here.loss
        moves, gains = self.here.single_steps(norms, self.box)
        if gains.max() > least_gain and norms @ moves**2 > x.size**2 * self.here.squared_noise():
            return False  # One entry alone could do better, so the solve can be spared.
        damping = self.here.least_damping() * np.where(norms > 0, norms, 1)
        v = self.here.solve(damping, self.here.is_free, np.zeros_like(norms))[0]
        if self.here.promise(v) <= least_gain:
            return True
        # A column that is far too large also gives a tiny step.
        is_tiny = (abs(v) <= self.rounding * abs(x)).all()
        return bool(is_tiny) and all(
            map(self._is_rounding, self.here.suspects(norms, self.box)[:1])
        )

    def loss_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Evaluates any point, for a check of convergence. Each call costs a Jacobian."""
        point = self._evaluate(x)
        return point.loss, self._linearize(point).gradient

    def covariance(self) -> np.ndarray:
        here, robust = self.here, self.robust
        rows, unknowns = here.raw.size, here.x.size
        spread = here.loss if robust is None else robust.spread(here.raw, unknowns)
        system, inverse = here.system, None
        if rows > unknowns and spread < math.inf:
            if robust is not None:
                blocks = functools.partial(self._raw_jacobian, here, self._gaps(here))
                system = Triangle(blocks, here.raw, unknowns)
            elif not isinstance(system, Triangle):
                system = Triangle(system.blocks, here.residuals, unknowns)
            inverse = system.inverse_normal(self.rounding)
        if inverse is None:
            return np.broadcast_to(np.inf, (unknowns, unknowns))
        return spread / (rows - unknowns) * inverse

    def _evaluate(self, x: np.ndarray) -> Evaluated:
        self.evaluations += 1
        raw = np.asarray(self.problem.residuals(x), np.float64)
        residuals = raw if self.robust is None else self.robust.shrunk(raw)
        penalty = np.sum(self.problem.ridge * x.astype(np.float64) ** 2)
        return Evaluated(x, raw, residuals, float(residuals @ residuals + penalty))

    def _linearize(self, point: Evaluated) -> LinearModel:
        gaps = self._gaps(point)

        def blocks() -> Iterable[np.ndarray]:
            raw = self._raw_jacobian(point, gaps)
            if self.robust is None:
                return raw
            return self.robust.shrunk_jacobian(raw, point.raw)

        system, ridge = self.form(blocks, point.residuals, point.x.size), self.problem.ridge
        gradient = 2 * (system.gradient + ridge * point.x)
        is_free = (
            np.ones(point.x.size, bool)
            if self.box is None
            else ~self.box.holds_back(point.x, gradient)
        )
        norms, epsilon = system.squared_norms + ridge, self.problem.epsilon
        return LinearModel(*point, system, gradient, norms, is_free, gaps.first, ridge, epsilon)

    def _raw_jacobian(self, point: Evaluated | LinearModel, gaps: Gaps) -> Iterable[np.ndarray]:
        self.jacobians += 1
        return gaps.filled(self.problem.jacobian(point.x))

    def _gaps(self, point: Evaluated | LinearModel) -> Gaps:
        # Among a network's many weights, differences would cost too much.
        return Gaps(functools.partial(self._slopes, point) if self.form is Triangle else None)

    def _slopes(self, point: Evaluated | LinearModel, entry: int, steps: int) -> np.ndarray:
        """The residuals' difference quotients, towards the farther bound."""
        x = point.x.copy()
        length = steps * self.problem.epsilon ** (1 / 3) * (abs(x[entry]) or 1)
        x[entry] += length * _roomier_side(self.box, x, entry)
        moved = self._evaluate(self.problem.rounded(inside(self.box, x)))
        return (moved.raw - point.raw) / (float(moved.x[entry]) - float(point.x[entry]))

    def _just_inside(self, new: LinearModel) -> LinearModel:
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

    def _loses_an_unknown(self, new: LinearModel) -> bool:
        """Whether the step leaves an unknown where it no longer matters, as in exp(−kt) with a huge k."""
        here = self.here
        if self.form is not Triangle or any(_on_bound(self.box, x).any() for x in (here.x, new.x)):
            return False  # A network can spare a weight, and an unknown on a bound may silence another.
        return bool(
            (
                new.squared_norms < _COLLAPSE * here.squared_norms * min(1, new.loss / here.loss)
            ).any()
        )

    def _try(
        self, v: np.ndarray, solve: Callable[..., np.ndarray], promised: float, metric: np.ndarray
    ) -> Evaluated | None:
        """Evaluates the step `v`, and bends it by the geodesic acceleration if it gains too little.

        The plain step itself measures the bend. Returns `None` if the step is too long to trust.
        """
        plain, system = self._evaluate(self._shifted(v)), self.here.system
        if not math.isfinite(plain.loss):
            return None
        is_good = self.here.loss - plain.loss >= _GOOD_GAIN * promised
        is_rounding = system.squared_length(v) <= self.here.squared_noise()
        if is_rounding or (is_good and not system.is_kept):
            return plain
        acceleration = solve(2 * self._bend(plain, v))
        if not metric @ acceleration**2 <= _SHARPEST_BEND**2 * (metric @ v**2):
            return None
        if is_good:
            return plain
        best, step = plain, v + acceleration / 2
        # Each bent step measures the bend better, and the same factors give the next.
        for count in range(_MOST_BENDS if self.form is not Triangle and system.is_kept else 1):
            if count:
                step = v + solve(self._bend(best, step))
            x = self._shifted(step)
            is_same = (abs(x - best.x) <= 2 * np.spacing(abs(best.x))).all()  # To rounding.
            if is_same or not (curved := self._evaluate(x)).loss < best.loss:
                break
            best = curved
        return best

    def _bend(self, end: Evaluated, step: np.ndarray) -> np.ndarray:
        """How far the residuals at the end of a step are from the linear model's, reduced."""
        system = self.here.system
        return system.reduce(end.residuals - self.here.residuals) - system.image(step)

    def _shifted(self, v: np.ndarray) -> np.ndarray:
        x = self.here.x
        return self.problem.rounded(inside(self.box, (x + v).astype(x.dtype)))

    # When no step helps.

    def _obstacle(self, scale: np.ndarray) -> str:
        """Returns the reason why no step helps, or "" at the precision floor."""
        here = self.here
        change = np.linalg.norm(self._evaluate(here.x).residuals - here.residuals)
        if not change <= (self.here.squared_noise() + self.problem.epsilon * here.loss) ** 0.5:
            return (
                "Stalled: the same point gave other residuals the second time. Fix the seed of "
                "whatever they draw."
            )
        if self.refused:
            return f"Stalled: at each lower point, {self.refused}."
        if here.squared_norms.max() ** 0.5 > np.finfo(here.x.dtype).max:
            return f"Stalled where the Jacobian overflows {here.x.dtype}. Start nearer, or use float64."
        for suspect in self.here.suspects(scale, self.box)[:_MOST_SUSPECTS]:
            entry = suspect[0]
            if scale[entry] > self.here.least_effect()[entry]:
                if not self._is_rounding(suspect):
                    return (
                        "Stalled: no step lowered the sum of squares, though by the Jacobian a change of "
                        f"{self.problem.name_of(entry)} should. The Jacobian may be wrong, the "
                        "residuals not smooth, or the precision too low."
                    )
            elif not self._rises_both_ways(entry):
                return (
                    f"Stalled on a plateau: at {here.x[entry]:g}, {self.problem.name_of(entry)} has next "
                    "to no effect on the residuals. Start where each unknown matters."
                )
        return ""

    def _is_rounding(self, suspect: tuple[int, float]) -> bool:
        """Whether the Jacobian holds over a far longer move. Only rounding can then spoil the short one."""
        (entry, move), here = suspect, self.here
        shortest = max(30 * abs(move), 100 * self.rounding * abs(here.x[entry]))
        for length in (shortest, 30 * shortest):
            moved = self._moved(entry, length * _roomier_side(self.box, here.x, entry))
            shift = moved.x.astype(np.float64) - here.x
            change = here.system.reduce(moved.residuals - here.residuals)
            found, expected = here.system.along(shift, change), here.system.squared_length(shift)
            if abs(found - expected) <= expected / 2 < math.inf:
                return True
        return False

    def _rises_both_ways(self, entry: int) -> bool:
        """Whether the loss rises both ways, so that a zero column marks a minimum, as for x² + 1."""
        length, loss = max(abs(self.here.x[entry]), 1) / 10, self.here.loss * (1 + self.rounding)
        return all(self._moved(entry, side * length).loss > loss for side in (1, -1))

    def _moved(self, entry: int, length: float) -> Evaluated:
        v = np.zeros(self.here.x.size)
        v[entry] = length
        return self._evaluate(self._shifted(v))

    def _not_finite(self, linear: LinearModel) -> str:
        if linear.gap is None:
            return "the Jacobian overflows"
        row, entry = linear.gap
        return f"the Jacobian is not finite for residual {row} and {self.problem.name_of(entry)}"


def start_advice(box: Box | None, x: np.ndarray) -> str:
    """What to do about a value that is not finite at the start."""
    if len(entries := np.flatnonzero(_on_bound(box, x))):
        entry = entries[0]
        return (
            f"Entry {entry} starts on its bound, {x[entry]:g}, which is also where a start outside the "
            "bounds is moved. Start strictly inside them, or check the data."
        )
    return "Check the data and the starting point."


def _roomier_side(box: Box | None, x: np.ndarray, entry: int) -> int:
    return -1 if box and box.upper[entry] - x[entry] < x[entry] - box.lower[entry] else 1


def _on_bound(box: Box | None, x: np.ndarray) -> np.ndarray:
    return np.zeros(x.shape, bool) if box is None else (x == box.lower) | (x == box.upper)


def _relief(gain: float, was_bent: bool) -> float:
    """The factor on the damping after a step that gained this share of its promise (Nielsen, 1999)."""
    return max(1 / 3 if was_bent else _MOST_RELIEF, 1 - (2 * gain - 1) ** 3)
