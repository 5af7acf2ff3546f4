"""SOAP, which runs Adam in the eigenbasis of Shampoo's preconditioner."""

from typing import Any

import keras
from keras import ops
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, refuse_narrowed_float64
from multigrad.optimizers.flat import FlatOptimizer, refreshed_if

ByAxis = dict[int, Tensor]  # A square matrix for each axis of a weight that is preconditioned.
State = list[dict[str, Any]]  # For each weight.
_SHIFT, _FLOOR = 1e-3, 1e-4


@keras.saving.register_keras_serializable("multigrad")
class SOAP(FlatOptimizer):
    """SOAP (Vyas et al., arXiv 2409.11321). For a matrix W with the gradient G:

        M ← β₁M + (1 − β₁)G,   V ← β₂V + (1 − β₂)(PᵀGQ)²
        W ← W − learning_rate·P (PᵀM̂Q / (√V̂ + ε)) Qᵀ,   with Adam's corrections of M and V
        L ← β₂L + (1 − β₂)GGᵀ,   R ← β₂R + (1 − β₂)GᵀG

    In the first step, and each `update_interval` steps later, one round of orthogonal iteration moves P
    towards the eigenvectors of L, and Q towards those of R. A weight with more axes has a basis for each,
    and a vector gets Adam.

    Two changes to the paper keep rounding from steering the run. The bases start from the identity, and
    follow L/tr L + 10⁻³I, so they stay as they were wherever eigenvalues are zero or equal. And ε grows by
    10⁻⁴·max √V̂, since Adam would blow up the noise in a direction that no gradient has. The price is that
    eigenvalues below a thousandth of their sum are resolved slowly, so on very ill-conditioned problems it
    converges more slowly than the paper's version.

    Args:
        update_interval: The number of steps that share a basis.
        max_dimension: A longer axis is not preconditioned. Every other axis takes two square matrices.
        **kwargs: Keras's standard arguments.

    Examples:
        >>> weight = keras.Variable(np.ones((2, 2), "float32"))
        >>> _ = mg.optimizers.SOAP(0.5).minimize(lambda: ops.sum(weight), [weight])
        >>> weight.numpy().round(2).tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """

    def __init__(
        self,
        learning_rate: Any = 0.003,
        beta_1: float = 0.95,
        beta_2: float = 0.95,
        epsilon: float = 1e-8,
        update_interval: int = 10,
        max_dimension: int = 10_000,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = self._require_fraction("beta_1", beta_1)
        self.beta_2 = self._require_fraction("beta_2", beta_2)
        self.epsilon = self._require_above("epsilon", epsilon, 0)
        self.update_interval = self._require_count("update_interval", update_interval)
        self.max_dimension = self._require_count("max_dimension", max_dimension)

    def initial_state(self, x: Tensor) -> State:
        refuse_narrowed_float64(dtype_of(x))
        state = []
        for zeros in self.unflatten(ops.zeros_like(x)):
            sizes = enumerate(zeros.shape if len(zeros.shape) > 1 else ())
            bases = {axis: ops.eye(n) for axis, n in sizes if 1 < n <= self.max_dimension}
            factors = {axis: 0 * basis for axis, basis in bases.items()}
            state.append({"m": zeros, "v": zeros, "factors": factors, "bases": bases})
        return state

    def step(
        self, state: State, x: Tensor, g: Tensor, learning_rate: Tensor, iteration: Tensor
    ) -> tuple[Tensor, State]:
        beta_1, beta_2, count = self.beta_1, self.beta_2, cast(iteration + 1, dtype_of(x))
        m_total, v_total = 1 - beta_1**count, 1 - beta_2**count
        directions, new = [], []
        for old, gradient in zip(state, self.unflatten(g), strict=True):
            bases = old["bases"]
            m = beta_1 * old["m"] + (1 - beta_1) * gradient
            v = beta_2 * old["v"] + (1 - beta_2) * _rotated(gradient, bases) ** 2
            size = ops.sqrt(v / v_total)
            size += self.epsilon + (_FLOOR * ops.max(size) if bases else 0)
            inverses = {axis: ops.transpose(basis) for axis, basis in bases.items()}
            directions.append(_rotated(_rotated(m / m_total, bases) / size, inverses))
            factors = {
                axis: beta_2 * factor + (1 - beta_2) * _gram(gradient, axis)
                for axis, factor in old["factors"].items()
            }
            new.append({"m": m, "v": v, "factors": factors, "bases": bases})
        new = refreshed_if(iteration % self.update_interval == 0, _with_new_bases, new)
        return x - learning_rate * self.flatten(directions), new


def _rotated(x: Tensor, bases: ByAxis) -> Tensor:
    for axis, basis in bases.items():
        x = ops.moveaxis(ops.matmul(ops.moveaxis(x, axis, -1), basis), -1, axis)
    return x


def _gram(x: Tensor, axis: int) -> Tensor:
    rows = ops.reshape(ops.moveaxis(x, axis, 0), (x.shape[axis], -1))
    return ops.matmul(rows, ops.transpose(rows))


def _with_new_bases(state: State) -> State:
    def iterated(basis: Tensor, factor: Tensor) -> Tensor:
        """One round of orthogonal iteration. The columns' signs vary by engine, and cancel in the step."""
        unit = factor / ops.maximum(ops.trace(factor), 1e-30)
        return ops.qr(ops.matmul(unit, basis) + _SHIFT * basis)[0]

    return [
        each | {"bases": {a: iterated(q, each["factors"][a]) for a, q in each["bases"].items()}}
        for each in state
    ]
