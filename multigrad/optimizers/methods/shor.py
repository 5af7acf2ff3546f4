"""Shor's space-dilation methods, for convex objectives that need not be smooth."""

import dataclasses
import math

import numpy as np
from multigrad.optimizers.methods.method import (
    Method,
    Residual,
    State,
    StateView,
    Status,
    scalars,
)


@dataclasses.dataclass
class Dilation(Method):
    """Holds B, a product of factors I + cξξᵀ.

    With `memory=k` it is the product of the last k, kept as I + ΞᵀTΞ with T a k-by-k matrix.
    """

    memory: int | None
    max_matrix_bytes: float
    failure_reason = "The gradient is not finite."

    @property
    def passes_kinks(self) -> bool:
        return self.memory is None

    def initial_state(self, x: np.ndarray) -> State:
        state = scalars(x, "best_loss", "factors")
        state |= {"best": np.full_like(x, np.nan), "last": np.zeros_like(x)}
        if self.memory is None:
            remedy = "`memory=k`, or LBFGS for a smooth objective"
            return state | {"B": self._identity(x, self.max_matrix_bytes, remedy)}
        t = self._square(self.memory, x, self.max_matrix_bytes, "a smaller `memory`")
        return state | {"axes": self._history((self.memory,), x), "T": t}

    def _times_b(self, state: StateView, v: np.ndarray, transposed: bool = False) -> np.ndarray:
        if self.memory is None:
            return v @ state.B if transposed else state.B @ v
        return v + ((state.T.T if transposed else state.T) @ (state.axes @ v)) @ state.axes

    def _dilate(self, state: StateView, axis: np.ndarray, c: float) -> None:
        """B ← B(I + c·axis·axisᵀ)."""
        if self.memory is None:
            state.B += np.outer(c * (state.B @ axis), axis)
            return
        slot = state.factors % self.memory
        state.T[slot] = state.T[:, slot] = 0
        state.axes[slot] = axis
        state.T[:, slot] = c * (state.T @ (state.axes @ axis))
        state.T[slot, slot], state.factors = c, state.factors + 1

    def step(
        self, arrays: State, x: np.ndarray, g: np.ndarray, loss: float, learning_rate: float
    ) -> tuple[np.ndarray, State]:
        state = StateView(arrays)
        state.status = Status.RUNNING
        with np.errstate(all="ignore"):
            state.last = self._move(state, x, g, learning_rate)
        if state.status == Status.FAILED:
            raise FloatingPointError(f"{self.label} met a gradient that is not finite.")
        return state.last, arrays

    def _move(
        self, state: StateView, x: np.ndarray, g: np.ndarray, learning_rate: float
    ) -> np.ndarray:
        raise NotImplementedError

    def is_stale(self, arrays: State, x: np.ndarray, loss: float) -> bool:
        """Whether the start or the objective has changed, so that the learned B no longer applies."""
        state = StateView(arrays)
        # Another device or backend rounds the same loss differently.
        is_same_loss = math.isclose(loss, state.best_loss, rel_tol=64 * np.finfo(x.dtype).eps)
        return not (is_same_loss and np.array_equal(x, state.best))

    def begin(self, arrays: State, x: np.ndarray, loss: float) -> np.ndarray:
        """Resumes from the method's last point, though a driver starts from the best one."""
        state = StateView(arrays)
        if self.is_stale(arrays, x, loss):
            state.last, state.best = x, x
        state.best_loss = loss
        return state.last

    def best(self, arrays: State, x: np.ndarray, loss: float) -> tuple[np.ndarray, float]:
        state = StateView(arrays)
        if loss < state.best_loss:
            state.best, state.best_loss = x, loss
        return state.best, state.best_loss


def _size(v: np.ndarray) -> float:
    """A power of two near the largest entry. Dividing by it is exact, and removes the loss's scale."""
    return 2.0 ** max(math.frexp(np.abs(v).max())[1], np.finfo(v.dtype).minexp)


def _length(v: np.ndarray) -> float:
    """The norm, or 0 where its square would underflow."""
    norm = float(np.linalg.norm(v))
    return norm if norm > math.sqrt(np.finfo(v.dtype).tiny) / np.finfo(v.dtype).eps ** 0.25 else 0.0


@dataclasses.dataclass
class EllipsoidMethod(Dilation):
    """The ellipsoid method. `Ellipsoid` gives the equations."""

    radius: float
    residual_kind = Residual.EXCESS_LOSS

    def initial_state(self, x: np.ndarray) -> State:
        if x.size < 2:
            raise ValueError(f"{self.label} needs at least two weights. For one, use RAlgorithm.")
        return super().initial_state(x) | {"radius": np.array(self.radius, x.dtype)}

    def _move(
        self, state: StateView, x: np.ndarray, g: np.ndarray, learning_rate: float
    ) -> np.ndarray:
        if not np.isfinite(g).all():
            state.status = Status.FAILED
            return x
        n, p = x.size, self._times_b(state, g / (size := _size(g)), transposed=True)
        state.residual = state.radius * size * (norm := _length(p))
        moved = (
            x - learning_rate * state.radius / (n + 1) * self._times_b(state, p / norm)
            if norm
            else x
        )
        if np.array_equal(moved, x) or not np.isfinite(moved).all():
            state.status = Status.PRECISION_FLOOR
            return x
        growth = n / math.sqrt(n * n - 1)
        # With a full memory, the factor that is dropped takes its own growth with it.
        if self.memory is None or state.factors < self.memory:
            state.radius *= growth
        self._dilate(state, p / norm, math.sqrt((n - 1) / (n + 1)) - 1)
        state.steps += 1
        return moved


@dataclasses.dataclass
class RMethod(Dilation):
    """The r-algorithm. `RAlgorithm` gives the equations."""

    dilation: float
    residual_kind = Residual.DISTANCE
    _MAX_MOVES = 500

    def initial_state(self, x: np.ndarray) -> State:
        state = super().initial_state(x) | scalars(x, "travel", "moves")
        return state | {
            "h": np.ones((), x.dtype),
            "d": np.zeros_like(x),
            "gradient": np.zeros_like(x),
        }

    def _move(
        self, state: StateView, x: np.ndarray, g: np.ndarray, learning_rate: float
    ) -> np.ndarray:
        state.residual = np.inf
        if not np.isfinite(g).all():
            state.h /= 2  # Half of the last move is taken back.
            back = x + learning_rate * state.h * state.d
            if np.array_equal(back, x):
                state.status = Status.FAILED
            return back
        if state.moves and (state.d @ g <= 0 or state.moves >= self._MAX_MOVES):
            state.h *= 0.9 if state.moves == 1 else 1
            change = g - state.gradient
            eta = self._times_b(state, change / _size(change), transposed=True)
            if norm := _length(eta):
                self._dilate(state, eta / norm, 1 / self.dilation - 1)
            state.residual, state.steps, state.moves = state.travel, state.steps + 1, 0
            if state.travel == 0:
                state.status = Status.PRECISION_FLOOR
        if not state.moves:
            p = self._times_b(state, g / _size(g), transposed=True)
            if not (norm := _length(p)):
                state.status = Status.PRECISION_FLOOR
                return x
            state.d, state.gradient, state.travel = self._times_b(state, p / norm), g, 0
        moved = x - learning_rate * state.h * state.d
        state.moves, state.travel = state.moves + 1, state.travel + np.linalg.norm(moved - x)
        state.h *= 1.1 if state.moves % 3 == 0 else 1
        return moved
