"""Shor's space-dilation methods, for convex objectives that need not be smooth."""

import math
from typing import Any

import keras
import numpy as np
from multigrad.optimizers.method import MAX_MATRIX_BYTES, Fields, Method, State, Status, scalars


class Dilation(Method):
    """Holds B, a product of factors I + cξξᵀ.

    With `memory=k` it is the product of the last k, kept as I + ΞᵀTΞ with T a k-by-k matrix.
    """

    _failure_reason = "The gradient is not finite."

    def __init__(self, memory: int | None, max_matrix_bytes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.memory = memory if memory is None else self._require_count("memory", memory)
        self.max_matrix_bytes = self._require_above("max_matrix_bytes", max_matrix_bytes, 0)

    def initial_state(self, x: np.ndarray) -> State:
        state = scalars(x, "best_loss", "factors")
        state |= {"best": np.full_like(x, np.nan), "last": np.zeros_like(x)}
        if self.memory is None:
            remedy = "`memory=k`, or LBFGS for a smooth objective"
            return state | {"B": self._identity(x, int(self.max_matrix_bytes), remedy)}
        k = self.memory
        return state | {"axes": np.zeros((k, x.size), x.dtype), "T": np.zeros((k, k), x.dtype)}

    def _times_b(self, now: Fields, v: np.ndarray, transposed: bool = False) -> np.ndarray:
        if self.memory is None:
            return v @ now.B if transposed else now.B @ v
        return v + ((now.T.T if transposed else now.T) @ (now.axes @ v)) @ now.axes

    def _dilate(self, now: Fields, axis: np.ndarray, c: float) -> None:
        """B ← B(I + c·axis·axisᵀ)."""
        if self.memory is None:
            now.B += np.outer(c * (now.B @ axis), axis)
            return
        slot = now.factors % self.memory
        now.T[slot] = now.T[:, slot] = 0
        now.axes[slot] = axis
        now.T[:, slot] = c * (now.T @ (now.axes @ axis))
        now.T[slot, slot], now.factors = c, now.factors + 1

    def step(
        self, state: State, x: np.ndarray, g: np.ndarray, learning_rate: float = 1.0
    ) -> tuple[np.ndarray, State]:
        now = Fields(state)
        now.status = Status.RUNNING
        with np.errstate(all="ignore"):
            now.last = self._move(now, x, g, learning_rate)
        if now.status == Status.FAILED:
            raise FloatingPointError(f"{self._label} met a gradient that is not finite.")
        return now.last, state

    def _move(self, now: Fields, x: np.ndarray, g: np.ndarray, learning_rate: float) -> np.ndarray:
        raise NotImplementedError

    def _begin(self, state: State, x: np.ndarray, loss: float) -> np.ndarray:
        """A driver leaves the best point, while the method goes on from its last."""
        now = Fields(state)
        if not (np.array_equal(x, now.best) and loss == now.best_loss):
            state.update(self.initial_state(x))  # What B has ruled out held for another objective.
            now.last, now.best, now.best_loss = x, x, loss
        return now.last

    def _best(self, state: State, x: np.ndarray, loss: float) -> tuple[np.ndarray, float]:
        now = Fields(state)
        if loss < now.best_loss:
            now.best, now.best_loss = x, loss
        return now.best, now.best_loss


def _length(v: np.ndarray) -> float:
    """The norm, or 0 where its square would underflow."""
    norm = float(np.linalg.norm(v))
    return norm if norm > math.sqrt(np.finfo(v.dtype).tiny) / np.finfo(v.dtype).eps ** 0.25 else 0.0


@keras.saving.register_keras_serializable("multigrad")
class Ellipsoid(Dilation):
    """Shor's ellipsoid method. With ξ = Bᵀg/|Bᵀg| and β = √((n−1)/(n+1)):

        x ← x − r/(n+1)·Bξ,   B ← B + (β−1)(Bξ)ξᵀ,   r ← r·n/√(n²−1)

    For a convex objective with its minimum within `radius` of the start, the loss is within r|Bᵀg| of
    that minimum. That is what `tolerance` bounds.

    Args:
        radius: The first r.
        memory: Keeps only this many factors of B, in O(memory·n). The bound then no longer holds.
        max_matrix_bytes: A larger dense B is refused.
        **kwargs: Keras's standard arguments. `learning_rate` scales each move.

    Example:
        >>> kinked = lambda x: ops.sum(ops.abs(x - 1))
        >>> mg.minimize(kinked, ops.zeros(2), mg.optimizers.Ellipsoid(radius=3)).fun < 1e-4
        True
    """

    _residual_name = "excess loss r|Bᵀg| (a bound only if B is dense and `radius` held the minimum)"

    def __init__(
        self,
        radius: float = 1.0,
        *,
        memory: int | None = None,
        max_matrix_bytes: int = MAX_MATRIX_BYTES,
        **kwargs: Any,
    ) -> None:
        super().__init__(memory, max_matrix_bytes, **kwargs)
        self.radius = self._require_above("radius", radius, 0)

    def initial_state(self, x: np.ndarray) -> State:
        if x.size < 2:
            raise ValueError(f"{self._label} needs at least two weights. For one, use RAlgorithm.")
        return super().initial_state(x) | {"radius": np.array(self.radius, x.dtype)}

    def _move(self, now: Fields, x: np.ndarray, g: np.ndarray, learning_rate: float) -> np.ndarray:
        if not np.isfinite(g).all():
            now.status = Status.FAILED
            return x
        n, p = x.size, self._times_b(now, g, transposed=True)
        now.residual = now.radius * (norm := _length(p))
        moved = (
            x - learning_rate * now.radius / (n + 1) * self._times_b(now, p / norm) if norm else x
        )
        if np.array_equal(moved, x) or not np.isfinite(moved).all():
            now.status = Status.PRECISION_FLOOR
            return x
        growth = n / math.sqrt(n * n - 1)
        if (
            self.memory is None or now.factors < self.memory
        ):  # A dropped factor takes its growth along.
            now.radius *= growth
        self._dilate(now, p / norm, math.sqrt((n - 1) / (n + 1)) - 1)
        now.steps += 1
        return moved


@keras.saving.register_keras_serializable("multigrad")
class RAlgorithm(Dilation):
    """Shor's r-algorithm, with an adaptive step h.

    It moves by h along −d, where d = BBᵀg/|Bᵀg|, until the gradient g₊ has d·g₊ ≤ 0. Then, with η the
    unit vector along Bᵀ(g₊ − g):

        B ← B + (1/dilation − 1)(Bη)ηᵀ

    h grows by a tenth at every third move, and shrinks by a tenth if one move was enough. `tolerance`
    bounds the distance covered in an iteration.

    Args:
        dilation: How much each iteration shrinks the space along η.
        memory: Keeps only this many factors of B, in O(memory·n).
        max_matrix_bytes: A larger dense B is refused.
        **kwargs: Keras's standard arguments. `learning_rate` is the first h.
    """

    _residual_name = "distance covered in the last iteration"
    _MAX_MOVES = 500

    def __init__(
        self,
        *,
        dilation: float = 4.0,
        memory: int | None = None,
        max_matrix_bytes: int = MAX_MATRIX_BYTES,
        **kwargs: Any,
    ) -> None:
        super().__init__(memory, max_matrix_bytes, **kwargs)
        self.dilation = self._require_above("dilation", dilation, 1)

    def initial_state(self, x: np.ndarray) -> State:
        state = super().initial_state(x) | scalars(x, "travel", "moves")
        return state | {
            "h": np.ones((), x.dtype),
            "d": np.zeros_like(x),
            "gradient": np.zeros_like(x),
        }

    def _move(self, now: Fields, x: np.ndarray, g: np.ndarray, learning_rate: float) -> np.ndarray:
        now.residual = np.inf
        if not np.isfinite(g).all():
            now.h /= 2  # Half of the last move is taken back.
            back = x + learning_rate * now.h * now.d
            if np.array_equal(back, x):
                now.status = Status.FAILED
            return back
        if now.moves and (now.d @ g <= 0 or now.moves >= self._MAX_MOVES):
            now.h *= 0.9 if now.moves == 1 else 1
            eta = self._times_b(now, g - now.gradient, transposed=True)
            if norm := _length(eta):
                self._dilate(now, eta / norm, 1 / self.dilation - 1)
            now.residual, now.steps, now.moves = now.travel, now.steps + 1, 0
            if now.travel == 0:
                now.status = Status.PRECISION_FLOOR
        if not now.moves:
            p = self._times_b(now, g, transposed=True)
            if not (norm := _length(p)):
                now.status = Status.PRECISION_FLOOR
                return x
            now.d, now.gradient, now.travel = self._times_b(now, p / norm), g, 0
        moved = x - learning_rate * now.h * now.d
        now.moves, now.travel = now.moves + 1, now.travel + np.linalg.norm(moved - x)
        now.h *= 1.1 if now.moves % 3 == 0 else 1
        return moved
