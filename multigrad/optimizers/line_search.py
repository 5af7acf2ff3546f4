"""A strong-Wolfe line search, as a state machine that takes one evaluation per step.

It brackets a step length and narrows the bracket by cubic interpolation. `low` is the best length so
far, and `high` the other end once there is one. Each is (length, loss, slope).
"""

import enum
import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from multigrad.core.discovery import plugin
from multigrad.optimizers.flat import weights_of
from multigrad.optimizers.method import Fields, Method, State, Status, scalars

_DECREASE, _CURVATURE = 1e-4, 0.9  # Wolfe's c₁ and c₂.
_MAX_TRIALS = 30
_MAX_STALLS = 5  # Accepted steps in a row that leave the loss as it was.
_WHY_NOT = "a line search needs the true loss and gradient at the points that it picks."


class Phase(enum.IntEnum):
    START = 0
    CONFIRM = 1  # The accepted point is being evaluated again.
    SEARCH = 2
    RECHECK = 3  # The same, after a failed search.
    DONE = 4


class LineSearchMethod(Method):
    """A subclass supplies the curvature model: `_curvature`, `_learn`, `_forget`, `_direction`."""

    _residual_name = "largest gradient entry"
    _failure_reason = (
        "The line search found no lower point, even along the gradient. The gradient may be wrong, "
        "or the objective not smooth or not bounded."
    )

    def __init__(self, learning_rate: Any = 1.0, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        self._refuse_features(_WHY_NOT)

    def _curvature(self, x: np.ndarray) -> State:
        raise NotImplementedError

    def _forget(self, now: Fields) -> None:
        raise NotImplementedError

    def _learn(
        self, now: Fields, s: np.ndarray, y: np.ndarray, g: np.ndarray, length: float
    ) -> None:
        """Takes in a step `s` that changed the gradient by `y`, to `g`. It is known that s·y > 0."""
        raise NotImplementedError

    def _direction(self, now: Fields, just_learned: bool) -> np.ndarray:
        raise NotImplementedError

    def _check_weights(self, variables: Sequence[keras.Variable]) -> None:
        super()._check_weights(variables)
        self._refuse_features(_WHY_NOT, variables)

    def initial_state(self, x: np.ndarray) -> State:
        vectors = ("point", "gradient", "direction", "trial", "low_gradient")
        return {
            **scalars(
                x, "loss slope length reach", "phase trials pairs stalls steps_at_start fallback"
            ),
            **{name: np.zeros_like(x) for name in vectors},
            **{name: np.zeros(3, x.dtype) for name in ("low", "high")},
            **self._curvature(x),
        }

    def _begin(self, state: State, x: np.ndarray, loss: float) -> np.ndarray:
        state["phase"][...] = Phase.START
        return x

    def _best(self, state: State, x: np.ndarray, loss: float) -> tuple[np.ndarray, float]:
        return state["point"], float(state["loss"])

    def step(
        self, state: State, x: np.ndarray, g: np.ndarray, loss: float, learning_rate: float = 1.0
    ) -> tuple[np.ndarray, State]:
        now = Fields(state)
        with np.errstate(all="ignore"):
            if now.phase == Phase.START or not np.array_equal(x, now.trial):  # Weights were set.
                self._start(now, x, g, loss)
            elif now.phase == Phase.SEARCH:
                self._judge(now, g, loss, learning_rate)
            else:
                self._require_same_loss(now, loss)
                if now.phase == Phase.RECHECK and now.pairs and not now.fallback:
                    now.fallback = (
                        True  # Along the gradient. The curvature is kept if that fails too.
                    )
                elif now.phase == Phase.RECHECK:
                    self._give_up(now)
                if now.phase != Phase.DONE:
                    self._search(now, learning_rate, just_learned=False)
        return now.trial, state

    def _start(self, now: Fields, x: np.ndarray, g: np.ndarray, loss: float) -> None:
        if not (math.isfinite(loss) and np.isfinite(g).all()):
            raise ValueError(
                f"{self._label} can't start where the loss ({loss}) or its gradient is not finite. "
                "Check the data and the starting point."
            )
        now.point = now.trial = x
        now.fallback = False
        now.gradient, now.loss, now.residual = g, loss, np.abs(g).max()
        now.phase, now.status, now.stalls, now.steps_at_start = (
            Phase.CONFIRM,
            Status.RUNNING,
            0,
            now.steps,
        )

    def _require_same_loss(self, now: Fields, loss: float) -> None:
        # Shuffled rows are summed in another order, and a small loss is a square of rounded errors.
        if not abs(loss - now.loss) <= _rounding(now) + 10 * _epsilon(now) * abs(now.loss) ** 0.5:
            raise ValueError(
                f"{self._label} needs a fixed objective, but the same weights gave the loss "
                f"{now.loss:.9g} and then {loss:.9g}. Mini-batches, dropout and changing state all do "
                "that. Use `multigrad.fit_full_batch`, or one batch with no randomness or state."
            )

    def _start_afresh(self, now: Fields) -> None:
        now.pairs = 0
        self._forget(now)

    def _give_up(self, now: Fields) -> None:
        """It is the floor if the slope flattened before the loss could fall by more than noise."""
        noise = _rounding(now) + _epsilon(now) ** 0.5 * abs(now.loss)
        is_floor = now.reach * abs(now.slope) <= noise
        now.phase, now.status = Phase.DONE, Status.PRECISION_FLOOR if is_floor else Status.FAILED

    def _search(self, now: Fields, learning_rate: float, just_learned: bool) -> None:
        is_modelled = now.pairs and not now.fallback
        if is_modelled:
            now.direction = self._direction(now, just_learned)
            now.slope = now.direction @ now.gradient
        if is_modelled and not -math.inf < now.slope < 0:
            self._start_afresh(now)
        if now.fallback or not now.pairs:
            now.direction = -now.gradient / max(now.residual, np.finfo(now.point.dtype).tiny)
            now.slope = now.direction @ now.gradient
            learning_rate /= max(float(np.linalg.norm(now.direction)), 1.0)
        if now.slope == 0 or now.stalls >= _MAX_STALLS:
            now.trial, now.phase, now.status = now.point, Phase.DONE, Status.PRECISION_FLOOR
            return
        now.low, now.high = (0, now.loss, now.slope), np.inf
        now.phase, now.trials, now.reach = Phase.SEARCH, 0, np.inf
        self._try(now, learning_rate)

    def _try(self, now: Fields, length: float) -> None:
        now.length, now.trials = length, now.trials + 1
        now.trial = self._point_at(now, now.length)

    def _point_at(self, now: Fields, length: float) -> np.ndarray:
        point = now.point + length * now.direction
        return self._packing.rounded(point) if self.built else point

    def _judge(self, now: Fields, g: np.ndarray, loss: float, learning_rate: float) -> None:
        length, slope = now.length, float(g @ now.direction)
        low, high = now.low.tolist(), now.high.tolist()
        before, expected = low, -length * now.slope
        # Where the expected fall is below rounding, only the slope can tell good from bad.
        blur = 4 * _epsilon(now) * abs(now.loss)
        fell = loss <= now.loss - _DECREASE * expected and loss <= low[1]
        good = fell or (expected <= 25 * blur and loss <= low[1] + blur)
        if not (math.isfinite(loss) and math.isfinite(slope)):
            high = [length, math.inf, math.inf]
        else:
            if slope >= _CURVATURE * now.slope:
                now.reach = min(now.reach, length)
            if not good:
                high = [length, loss, slope]
            elif abs(slope) <= -_CURVATURE * now.slope and loss <= now.loss:
                return self._accept(now, now.trial, g, loss, length, learning_rate)
            else:
                high = low if slope * (high[0] - low[0]) >= 0 else high
                low, now.low_gradient = [length, loss, slope], g
        now.low, now.high = low, high
        width = abs(high[0] - low[0])
        # With a lower point in hand, a bracket that can only hold rounding is not worth searching.
        is_spent = low[1] < now.loss and -width * now.slope <= blur
        collapsed = is_spent or width <= 4 * _epsilon(now) * low[0]
        if now.trials < _MAX_TRIALS and not collapsed:
            self._try(now, _next_length(before, low, high))
            if math.isinf(high[0]) or not np.array_equal(now.trial, now.point):
                return None
        if low[1] < now.loss:  # Not flat enough, but lower.
            point = self._point_at(now, low[0])
            return self._accept(now, point, now.low_gradient, low[1], low[0], learning_rate)
        now.trial, now.phase = now.point, Phase.RECHECK
        return None

    def _accept(
        self,
        now: Fields,
        x: np.ndarray,
        g: np.ndarray,
        loss: float,
        length: float,
        learning_rate: float,
    ) -> None:
        s, y = x - now.point, g - now.gradient
        curved = (
            -_epsilon(now) * length * now.slope < float(s @ y) < math.inf
            and 0 < float(y @ y) < math.inf
        )
        stalled = loss == now.loss
        if now.fallback and now.loss - loss > _rounding(now):  # The curvature was at fault.
            self._start_afresh(now)
        elif now.fallback:
            curved, stalled = False, True
        now.fallback = False
        if curved:
            self._learn(now, s, y, g, length)
            now.pairs += 1
        now.stalls = now.stalls + 1 if stalled else 0
        now.point, now.gradient, now.loss = x, g, loss
        now.residual, now.steps = max(g.max(), -g.min()), now.steps + 1
        self._search(now, learning_rate, just_learned=curved)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """`fit` ends on the accepted point, not on a trial."""
        is_failing = sys.exception() is not None
        try:
            self._leave_accepted_point()
        except TypeError:  # A failed step has emptied the variables on JAX. Its error comes first.
            if not is_failing:
                raise
        super().finalize_variable_values(var_list)

    def _leave_accepted_point(self) -> None:
        if self.built and (now := Fields(state := self._read_state())).phase != Phase.START:
            weights = self._packing.join([variable.numpy() for variable in weights_of(self)])
            if np.array_equal(weights, now.trial):
                plugin().assign(weights_of(self), self._packing.split_and_cast(now.point.copy()))
            self._warn_of_no_progress(now)
            now.phase = Phase.START
            self._write_state(state)

    def _warn_of_no_progress(self, now: Fields) -> None:
        if now.status == Status.FAILED:
            warnings.warn(f"{self._label} stopped early. {self._failure_reason}", stacklevel=2)
        elif now.steps == now.steps_at_start and not now.status and self._host_step.failure is None:
            warnings.warn(
                f"{self._label} accepted no step: each `fit` spends two evaluations on its start. "
                "Give it more epochs, or use `multigrad.fit_full_batch`.",
                stacklevel=2,
            )


def _epsilon(now: Fields) -> float:
    return float(np.finfo(now.point.dtype).eps)


def _rounding(now: Fields) -> float:
    """How far the loss can move from the rounding of itself and of the weights."""
    return 100 * _epsilon(now) * (abs(now.loss) + float(np.abs(now.gradient) @ np.abs(now.point)))


def _next_length(before: Sequence[float], low: Sequence[float], high: Sequence[float]) -> float:
    if math.isinf(high[0]):
        guess, gap = _cubic_minimum(before, low), low[0] - before[0]
        return (
            min(max(guess, low[0] + 1.1 * gap), low[0] + 4 * gap)
            if guess > low[0]
            else low[0] + 4 * gap
        )
    width = high[0] - low[0]
    if math.isinf(high[1]):
        return low[0] + 0.25 * width
    share = (_cubic_minimum(low, high) - low[0]) / width
    if math.isnan(share):
        return low[0] + 0.5 * width
    # A first trial can be far too long, so from zero the bracket may shrink faster.
    return low[0] + min(max(share, 0.1 if low[0] else 0.001), 0.9) * width


def _cubic_minimum(first: Sequence[float], second: Sequence[float]) -> float:
    """The minimum of the cubic through two (length, loss, slope) points, or NaN."""
    (a, loss_a, slope_a), (b, loss_b, slope_b) = np.array([first, second])
    bend = slope_a + slope_b - 3 * (loss_a - loss_b) / (a - b)
    root = np.sign(b - a) * np.sqrt(bend * bend - slope_a * slope_b)
    return float(b - (b - a) * (slope_b + root - bend) / (slope_b - slope_a + 2 * root))
