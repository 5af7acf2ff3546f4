"""Sophia, which divides its momentum by an estimate of the Hessian's diagonal."""

from collections.abc import Callable
from typing import Any

import keras
from multigrad import random
from keras import ops
from multigrad.base.arguments import is_count
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, refuse_narrowed_float64
from multigrad.optimizers.flat import FlatOptimizer, refreshed_if

State = dict[str, Tensor]


@keras.saving.register_keras_serializable("multigrad")
class Sophia(FlatOptimizer):
    """Sophia with Hutchinson's estimator (Liu et al., arXiv 2305.14342). With u a normal draw:

        m ← β₁m + (1 − β₁)g
        h ← β₂h + (1 − β₂)·u⊙Hu,   in the first step and each `update_interval` steps later
        x ← x − learning_rate·clip(m / max(γh, ε), −1, 1)

    Args:
        learning_rate: The most that a weight moves in one step.
        gamma: γ. A smaller one makes more entries reach the clip.
        epsilon: ε. The default is that of Keras's Adam. With the paper's 1e-12, rounding would move a weight
            whose true gradient is zero, such as a bias before batch normalization.
        update_interval: The number of steps that share one product with the Hessian.
        seed: Fixes each step's u, which is the same on every backend.
        **kwargs: Keras's standard arguments. Accumulation is refused.

    Examples:
        >>> weight = keras.Variable(3.0)
        >>> _ = mg.optimizers.Sophia(0.5).minimize(lambda: weight * weight, [weight])
        >>> float(weight.value)
        2.5
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.96,
        beta_2: float = 0.99,
        gamma: float = 0.01,
        epsilon: float = 1e-7,
        update_interval: int = 10,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = self._require_fraction("beta_1", beta_1)
        self.beta_2 = self._require_fraction("beta_2", beta_2)
        self.gamma = self._require_above("gamma", gamma, 0)
        self.epsilon = self._require_above("epsilon", epsilon, 0)
        self.update_interval = self._require_count("update_interval", update_interval)
        if not is_count(seed, 0) or seed >= 2**31:
            raise ValueError(
                f"{self._label} has `seed={seed!r}`. Pass an integer from 0 to 2**31 - 1."
            )
        self.seed = int(seed)

    def initial_state(self, x: Tensor) -> State:
        refuse_narrowed_float64(dtype_of(x))
        return {"m": ops.zeros_like(x), "h": ops.zeros_like(x)}

    def step(
        self,
        state: State,
        x: Tensor,
        g: Tensor,
        learning_rate: Tensor,
        iteration: Tensor,
        hvp: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, State]:
        def with_new_estimate(h: Tensor) -> Tensor:
            key = ops.stack([cast(self.seed, "int32"), cast(iteration, "int32")])
            u = random.normal(x.shape, dtype=dtype_of(x), seed=key)
            return self.beta_2 * h + (1 - self.beta_2) * u * hvp(u)

        m = self.beta_1 * state["m"] + (1 - self.beta_1) * g
        h = refreshed_if(iteration % self.update_interval == 0, with_new_estimate, state["h"])
        direction = ops.clip(m / ops.maximum(self.gamma * h, self.epsilon), -1, 1)
        return x - learning_rate * direction, {"m": m, "h": h}
