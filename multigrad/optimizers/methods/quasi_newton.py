"""Three models of the inverse Hessian H, on one line search."""

import dataclasses
import math

import numpy as np
from multigrad.optimizers.methods.bounded_lbfgs import direction_within
from multigrad.optimizers.methods.line_search import LineSearchMethod
from multigrad.optimizers.methods.method import State, StateView


@dataclasses.dataclass
class LimitedMemory(LineSearchMethod):
    """L-BFGS in compact form. `LBFGS` gives the equations."""

    memory: int
    max_matrix_bytes: float

    def _curvature(self, x: np.ndarray) -> State:
        m = self.memory
        square = self._square(m, x, self.max_matrix_bytes, "a smaller `memory`")
        return {
            "history": self._history((m, 2), x),  # A ring of pairs (s, y).
            "projections": np.zeros((m, 2), x.dtype),  # history · gradient
            "inverse_r": square,
            "yy": np.zeros(square.shape, x.dtype),
            "sy": np.zeros(m, x.dtype),
        }

    def _forget(self, state: StateView) -> None:
        state.history = state.projections = state.inverse_r = state.yy = state.sy = 0

    def _learn(
        self, state: StateView, s: np.ndarray, y: np.ndarray, g: np.ndarray, length: float
    ) -> None:
        slot, inverse_r = state.pairs % self.memory, state.inverse_r
        state.history[slot, 0], state.history[slot, 1] = s, y
        # Products with y are differences of products with gradients, which saves a pass.
        projections = self._project(state, g)
        with_y = projections - state.projections
        with_y[slot] = s @ y, y @ y
        state.projections = projections
        state.sy[slot] = sy = with_y[slot, 0]
        state.yy[slot] = state.yy[:, slot] = with_y[:, 1]
        inverse_r[slot] = inverse_r[:, slot] = 0  # What remains is the inverse without that pair.
        inverse_r[:, slot] = inverse_r @ with_y[:, 0] / -sy
        inverse_r[slot, slot] = 1 / sy

    def _direction(self, state: StateView, just_learned: bool) -> np.ndarray:
        if not just_learned:
            state.projections = self._project(state, state.gradient)
        if self.box is not None:
            pairs = state.history[
                np.arange(max(0, state.pairs - self.memory), state.pairs) % self.memory
            ]
            return direction_within(self.box, state.point, state.gradient, pairs[:, 0], pairs[:, 1])
        newest = (state.pairs - 1) % self.memory
        gamma = state.sy[newest] / state.yy[newest, newest]
        sg, yg = state.projections.T
        u = state.inverse_r @ sg
        weights = np.empty_like(state.projections)
        weights[:, 0] = (gamma * (yg - state.yy @ u) - state.sy * u) @ state.inverse_r
        weights[:, 1] = gamma * u
        direction = weights.ravel() @ state.history.reshape(2 * self.memory, -1)
        direction -= gamma * state.gradient
        return direction

    def _project(self, state: StateView, vector: np.ndarray) -> np.ndarray:
        return (state.history.reshape(2 * self.memory, -1) @ vector).reshape(-1, 2)


@dataclasses.dataclass
class Dense(LineSearchMethod):
    """The Broyden family of updates to a dense H. `BFGS` gives the equation."""

    max_matrix_bytes: float

    def _curvature(self, x: np.ndarray) -> State:
        return {"H": self._identity(x, self.max_matrix_bytes, "LBFGS")}

    def _forget(self, state: StateView) -> None:
        state.H = 0
        np.fill_diagonal(state.H, 1)

    def _direction(self, state: StateView, just_learned: bool) -> np.ndarray:
        return -(state.H @ state.gradient)

    def _learn(
        self, state: StateView, s: np.ndarray, y: np.ndarray, g: np.ndarray, length: float
    ) -> None:
        sy = float(s @ y)
        if not state.pairs:
            state.H *= sy / float(y @ y)
        hy = state.H @ y
        if not (yhy := float(y @ hy)) > 0:  # Rounding has spoiled H.
            return
        phi = tau = 1.0
        if state.pairs:  # Only then was the step along −Hg.
            phi, tau = self._scaling(-length * float(s @ state.gradient) / sy, yhy / sy, s.size)
        vectors = np.stack([hy, s / sy - hy / yhy, s])
        weighted = vectors.T * np.array([-1 / yhy / tau, phi * yhy / tau, 1 / sy], s.dtype)
        for start in range(0, s.size, 64):  # Blocks that stay in the cache, with no second matrix.
            block = state.H[start : start + 64]
            block *= 1 / tau
            block += weighted[start : start + 64] @ vectors
        # H that has grown by many orders is lost in rounding along the directions not yet taken, and
        # steps would follow the others onto a plateau. Rescaling, as with τ, would avoid that too.
        if tau == 1 and sy > 1.5 * yhy:
            state.H.flat[:: s.size + 1] += 10 * np.finfo(s.dtype).eps * state.H.diagonal().max()

    def _scaling(self, b: float, h: float, n: int) -> tuple[float, float]:
        """Returns (φ, τ), given b = s·H⁻¹s / y·s and h = y·Hy / y·s."""
        return 1.0, 1.0


class SelfScaled(Dense):
    """Chooses φ and τ at each step, as Al-Baali does."""

    def _scaling(self, b: float, h: float, n: int) -> tuple[float, float]:
        a = b * h - 1
        # Near 0, all updates agree. Far above, the scaling can leave H almost singular.
        if n == 1 or not 1e-12 < a < 100:
            return 1.0, 1.0
        rho = min(1, h * (1 - math.sqrt(a / (1 + a))))
        if rho <= 0:
            return 1.0, 1.0
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = max(1 + a * theta, rho)
        q, p = sigma ** (1 / (1 - n)), min(1, 1 / b)
        return (1 - theta) / sigma, min(p * q, sigma) if theta <= 0 else p * min(q, 1 / theta)
