"""The Keras side of Levenberg-Marquardt: its settings, and the state that is saved."""

from collections.abc import Sequence
from typing import Any, NoReturn

import keras
import numpy as np
from multigrad.base.errors import Unsupported
from multigrad.base.mode import mode
from multigrad.optimizers.methods import gauss_newton
from multigrad.optimizers.methods.method import State
from multigrad.optimizers.ready_made import MAX_MATRIX_BYTES, ReadyMade, refuse_features

_WHY_NOT = "it needs the true residuals at the points that it picks."


@keras.saving.register_keras_serializable("multigrad")
class LevenbergMarquardt(ReadyMade):
    """Fits a model with a squared-error loss, in `multigrad.fit_full_batch`.

    With residuals r, their Jacobian J and a damping λ, the step is

        v = −(JᵀJ + λD)⁻¹Jᵀr

    If it gains too little, it is bent to v + a/2, where a is the same solve for the residuals' second
    derivative along v (the geodesic acceleration of Transtrum and Sethna, 2012). With over 100 weights,
    the bend is refined up to three times, which is cheap beside a new J. λ falls after a good step
    and rises after a bad one. It is kept from call to call, and saved.

    J is built from per-example gradients, a group of rows at a time, so its memory does not grow with the
    rows. With n weights and m residuals, a step solves a system of the smaller size. Each call first checks
    that every row gives the same result alone as in its batch, which costs about one more J.
    `optimizer.iterations` counts the accepted steps.

    Args:
        scaled: If true, D holds the squared norms of J's columns, so it suits weights of any units.
            Earlier, larger norms fade with the loss, and a weight with little effect is damped by its
            relative change. If false, D = I, which often suits a neural network better.
        max_matrix_bytes: A larger JᵀJ is refused, or with fewer residuals than weights, a larger J.
        **kwargs: Such as `name`. Clipping, decay, averaging and accumulation are refused.
    """

    _takes_bounds = True

    def __init__(
        self, *, scaled: bool = True, max_matrix_bytes: int = MAX_MATRIX_BYTES, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if kwargs.get("learning_rate", 1) != 1:
            raise ValueError(f"{self._label} has no use for a `learning_rate`. Leave it out.")
        if not isinstance(scaled, bool):
            raise ValueError(f"{self._label} has `scaled={scaled!r}`. Pass True or False.")
        self.scaled = scaled
        self.max_matrix_bytes = self._require_above("max_matrix_bytes", max_matrix_bytes, 0)
        refuse_features(self, _WHY_NOT)

    def initial_state(self, x: np.ndarray) -> State:
        return gauss_newton.initial_state(x)

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        mode().run(refuse_gradient)

    def step(self, state: State, x: np.ndarray, g: np.ndarray) -> NoReturn:
        refuse_gradient()

    def _check_weights(self, variables: Sequence[keras.Variable]) -> None:
        super()._check_weights(variables)
        refuse_features(self, "it honours only `Bounds` and `NonNeg`.", variables)


def refuse_gradient() -> NoReturn:
    raise Unsupported.of(
        "solver",
        "LevenbergMarquardt needs the residuals and their Jacobian, and `fit`, `apply` and `minimize` "
        "have only a gradient. Use `multigrad.fit_full_batch` or `multigrad.least_squares`.",
    )
