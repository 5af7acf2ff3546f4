"""A strong-Wolfe line search, as a state machine that takes one evaluation per step.

It brackets a step length and narrows the bracket by cubic interpolation. `low` is the best length so
far, and `high` the other end once there is one. Each is (length, loss, slope).
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence

import numpy as np
from multigrad.optimizers.methods.box import Box, projected
from multigrad.optimizers.methods.method import (
    Method,
    Residual,
    State,
    StateView,
    Status,
    scalars,
)

_DECREASE, _CURVATURE = 1e-4, 0.9  # Wolfe's c₁ and c₂.
_MAX_TRIALS = 30
_TRIALS_IN_ROUNDING = 8  # With only one, float32 runs end on plateaus more often.
_MAX_STALLS = 5  # Accepted steps in a row that leave the loss as it was.


class Phase(enum.IntEnum):
    START = 0
    CONFIRM = 1  # The accepted point is being evaluated again.
    SEARCH = 2
    RECHECK = 3  # The same, after a failed search.
    DONE = 4


@dataclasses.dataclass
class LineSearchMethod(Method):
    """Base of the quasi-Newton methods.

    A subclass supplies the curvature model: `_curvature`, `_learn`, `_forget` and `_direction`.
    """

    rounded: Callable[[np.ndarray], np.ndarray]  # Gives a point as the weights would store it.
    box: Box | None = dataclasses.field(default=None, kw_only=True)  # `_direction` stays within it.
    residual_kind = Residual.GRADIENT
    failure_reason = (
        "The line search found no lower point, even along the gradient. The gradient may be wrong, "
        "or the objective not smooth or not bounded."
    )

    def _curvature(self, x: np.ndarray) -> State:
        raise NotImplementedError

    def _forget(self, state: StateView) -> None:
        raise NotImplementedError

    def _learn(
        self, state: StateView, s: np.ndarray, y: np.ndarray, g: np.ndarray, length: float
    ) -> None:
        """Takes in a step `s` that changed the gradient by `y`, to `g`. It is known that s·y > 0."""
        raise NotImplementedError

    def _direction(self, state: StateView, just_learned: bool) -> np.ndarray:
        raise NotImplementedError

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

    def begin(self, arrays: State, x: np.ndarray, loss: float) -> np.ndarray:
        arrays["phase"][...] = Phase.START
        return x

    def best(self, arrays: State, x: np.ndarray, loss: float) -> tuple[np.ndarray, float]:
        return arrays["point"], float(arrays["loss"])

    def step(
        self, arrays: State, x: np.ndarray, g: np.ndarray, loss: float, learning_rate: float
    ) -> tuple[np.ndarray, State]:
        state = StateView(arrays)
        with np.errstate(all="ignore"):
            # A point other than the trial means that the weights were set.
            if state.phase == Phase.START or not np.array_equal(x, state.trial):
                self._start(state, x, g, loss)
            elif state.phase == Phase.SEARCH:
                self._judge(state, g, loss, learning_rate)
            else:
                self._require_same_loss(state, loss)
                if state.phase == Phase.RECHECK and state.pairs and not state.fallback:
                    # Search along the gradient. The curvature is kept if that fails too.
                    state.fallback = True
                elif state.phase == Phase.RECHECK:
                    self._give_up(state)
                if state.phase != Phase.DONE:
                    self._search(state, learning_rate, just_learned=False)
        return state.trial, arrays

    def _start(self, state: StateView, x: np.ndarray, g: np.ndarray, loss: float) -> None:
        if not (math.isfinite(loss) and np.isfinite(g).all()):
            raise ValueError(
                f"{self.label} can't start where the loss ({loss}) or its gradient is not finite. "
                "Check the data and the starting point."
            )
        state.point = state.trial = x
        state.fallback = False
        state.gradient, state.loss = g, loss
        state.residual = np.abs(projected(self.box, x, g)).max()
        state.phase, state.status, state.stalls, state.steps_at_start = (
            Phase.CONFIRM,
            Status.RUNNING,
            0,
            state.steps,
        )

    def _require_same_loss(self, state: StateView, loss: float) -> None:
        # Shuffled rows are summed in another order, and a small loss is a square of rounded errors.
        if (
            not abs(loss - state.loss)
            <= _rounding(state) + 10 * _epsilon(state) * abs(state.loss) ** 0.5
        ):
            raise ValueError(
                f"{self.label} needs a fixed objective, but the same weights gave the loss "
                f"{state.loss:.9g} and then {loss:.9g}. Mini-batches, dropout and changing state all do "
                "that. Use `multigrad.fit_full_batch`, or one batch with no randomness or state."
            )

    def _start_afresh(self, state: StateView) -> None:
        state.pairs = 0
        self._forget(state)

    def _give_up(self, state: StateView) -> None:
        """Ends the run: at the precision floor if the slope flattened within the noise, or else as failed."""
        noise = _rounding(state) + _epsilon(state) ** 0.5 * abs(state.loss)
        is_floor = state.reach * abs(state.slope) <= noise
        state.phase, state.status = (
            Phase.DONE,
            Status.PRECISION_FLOOR if is_floor else Status.FAILED,
        )

    def _search(self, state: StateView, learning_rate: float, just_learned: bool) -> None:
        if state.stalls == _MAX_STALLS and state.pairs:
            state.fallback = True  # It is the floor only if the gradient's direction stalls too.
        is_modelled = state.pairs and not state.fallback
        if is_modelled:
            state.direction = self._direction(state, just_learned)
            state.slope = state.direction @ state.gradient
        if is_modelled and not -math.inf < state.slope < 0:
            self._start_afresh(state)
        if state.fallback or not state.pairs:
            downhill = -projected(self.box, state.point, state.gradient)
            state.direction = downhill / max(state.residual, np.finfo(state.point.dtype).tiny)
            learning_rate /= max(float(np.linalg.norm(state.direction)), 1.0)
            if self.box is not None:  # Or the nearest bound would stop all the entries.
                if np.isfinite(self.box.upper - self.box.lower).all():  # No step can go far wrong.
                    learning_rate = max(learning_rate, state.residual)
                gaps = np.abs(self.box.reaches(state.point, state.direction))
                state.direction *= np.minimum(gaps / learning_rate, 1)
            state.slope = state.direction @ state.gradient
        if state.slope == 0 or state.stalls >= _MAX_STALLS + state.fallback:
            state.trial, state.phase, state.status = state.point, Phase.DONE, Status.PRECISION_FLOOR
            return
        state.low, state.high = (0, state.loss, state.slope), np.inf
        state.phase, state.trials, state.reach = Phase.SEARCH, 0, np.inf
        self._try(state, learning_rate)

    def _try(self, state: StateView, length: float) -> None:
        state.length, state.trials = min(length, self._longest(state)), state.trials + 1
        state.trial = self._point_at(state, state.length)

    def _point_at(self, state: StateView, length: float) -> np.ndarray:
        if self.box is None:
            return self.rounded(state.point + length * state.direction)
        return self.rounded(self.box.move(state.point, state.direction, length))

    def _longest(self, state: StateView) -> float:
        """The length at which the direction meets a bound."""
        if self.box is None:
            return math.inf
        return float(self.box.reaches(state.point, state.direction).min())

    def _judge(self, state: StateView, g: np.ndarray, loss: float, learning_rate: float) -> None:
        length, slope = state.length, float(g @ state.direction)
        low, high = state.low.tolist(), state.high.tolist()
        before, expected = low, -length * state.slope
        # Where the expected fall is below rounding, only the slope can tell good from bad.
        blur = 4 * _epsilon(state) * abs(state.loss)
        fell = loss <= state.loss - _DECREASE * expected and loss <= low[1]
        good = fell or (expected <= 25 * blur and loss <= low[1] + blur)
        if not (math.isfinite(loss) and math.isfinite(slope)):
            high = [length, math.inf, math.inf]
        else:
            if slope >= _CURVATURE * state.slope:
                # Where the slope would reach zero, judged from the latest trial that saw it rise.
                state.reach = length * min(1, state.slope / (state.slope - slope))
            if not good:
                high = [length, loss, slope]
            elif loss <= state.loss and (
                _is_flat(state, slope) or (slope < 0 and length >= self._longest(state))
            ):
                return self._accept(state, state.trial, g, loss, length, learning_rate)
            else:
                high = low if slope * (high[0] - low[0]) >= 0 else high
                low, state.low_gradient = [length, loss, slope], g
        state.low, state.high = low, high
        width = abs(high[0] - low[0])
        # With a lower point in hand, a bracket that can only hold rounding is not worth searching.
        is_spent = low[1] < state.loss and -width * state.slope <= blur
        collapsed = is_spent or width <= 4 * _epsilon(state) * low[0]
        # Where `low` is higher only by rounding, its slope decides, and the loss counts as unchanged.
        is_level = (
            state.trials >= _TRIALS_IN_ROUNDING
            and 0 <= low[1] - state.loss <= 4 * blur
            and _is_flat(state, low[2])
        )
        if state.trials < _MAX_TRIALS and not (collapsed or is_level):
            self._try(state, _next_length(before, low, high))
            if math.isinf(high[0]) or not np.array_equal(state.trial, state.point):
                return None
        if low[1] < state.loss or is_level:  # One of Wolfe's two conditions has to do.
            point, loss = self._point_at(state, low[0]), min(low[1], state.loss)
            return self._accept(state, point, state.low_gradient, loss, low[0], learning_rate)
        state.trial, state.phase = state.point, Phase.RECHECK
        return None

    def _is_curvature_at_fault(self, state: StateView, loss: float, length: float) -> bool:
        """Whether a step along the gradient did better than a sound curvature model would have allowed."""
        if state.loss - loss > _rounding(state):
            return True
        promised = -float(self._direction(state, just_learned=False) @ state.gradient)
        return state.pairs > 2 * _MAX_STALLS and -length * state.slope > 10 * promised

    def _accept(
        self,
        state: StateView,
        x: np.ndarray,
        g: np.ndarray,
        loss: float,
        length: float,
        learning_rate: float,
    ) -> None:
        s, y = x - state.point, g - state.gradient
        curved = (
            -_epsilon(state) * length * state.slope < float(s @ y) < math.inf
            and 0 < float(y @ y) < math.inf
        )
        stalled = loss == state.loss
        if state.fallback and self._is_curvature_at_fault(state, loss, length):
            self._start_afresh(state)
            stalled = False
        elif state.fallback:
            curved, stalled = False, True
        state.fallback = False
        if curved:
            self._learn(state, s, y, g, length)
            state.pairs += 1
        state.stalls = state.stalls + 1 if stalled else 0
        state.point, state.gradient, state.loss = x, g, loss
        free = projected(self.box, x, g)
        state.residual, state.steps = max(free.max(), -free.min()), state.steps + 1
        self._search(state, learning_rate, just_learned=curved)


def _is_flat(state: StateView, slope: float) -> bool:
    return abs(slope) <= -_CURVATURE * state.slope


def _epsilon(state: StateView) -> float:
    return float(np.finfo(state.point.dtype).eps)


def _rounding(state: StateView) -> float:
    """How far the loss can move from the rounding of itself and of the weights."""
    return (
        100
        * _epsilon(state)
        * (abs(state.loss) + float(np.abs(state.gradient) @ np.abs(state.point)))
    )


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
