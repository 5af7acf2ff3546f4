"""An objective is a minimization problem on one NumPy vector. It is all that a solver knows.

Nests, tensors, variables, batches and compilation stay behind it. So a solver does the same
arithmetic on every backend, and can be run on plain NumPy:

    class Bowl(Objective):
        def value_and_grad(self, x):
            return x @ x, 2 * x

`FunctionObjective` makes one from a function of tensors, and `ModelObjective` from a compiled model.

The contract:

- The same point always gives the same values. An evaluation changes neither `x` nor any variable.
- A value that is not finite is returned, not raised: the solver backs off from it.
- The solver stays within `box`, and asks for a Jacobian only after it has had residuals.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

import keras
import numpy as np
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.engine.rule import Caller
from multigrad.engine.tensors import HALF
from multigrad.optimizers.methods.box import Box
from multigrad.optimizers.packing import Packing


@dataclasses.dataclass(eq=False)
class Objective:
    """One problem, for one run.

    A gradient method needs `value_and_grad`. Levenberg-Marquardt needs `residuals` and `jacobian`,
    and takes the loss to be Σ residuals² + Σ ridge·x².

    Attributes:
        start: The first point. It lies within `box`.
        packing: Where each of the user's arrays lies in the vector.
        box: The bounds, if there are any.
        weights: The variables that the vector stands for. Only a model has any.
        names: What a message calls each of the user's arrays.
        ridge: The factor on each entry's square.
        epsilon: That of the coarsest dtype behind the values, once they have been evaluated.
        evaluations: How often the objective has been called.
    """

    start: np.ndarray
    packing: Packing
    box: Box | None = None
    weights: Sequence[keras.Variable] = ()
    names: Sequence[str] = ("x0",)
    ridge: np.ndarray | float = 0.0
    epsilon: float = np.nan
    evaluations: int = 0

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        self.evaluations += 1
        return self.value_and_grad(x)

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss, and its gradient as an array like `x`, which may be read-only."""
        raise NotImplementedError

    def hvp(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        """The product of `v` with the Hessian at `x`, for an optimizer that names it."""
        raise NotImplementedError

    def residuals(self, x: np.ndarray) -> np.ndarray:
        """All the residuals, as one vector."""
        raise NotImplementedError

    def jacobian(self, x: np.ndarray) -> Iterable[np.ndarray]:
        """The rows of the residuals' Jacobian, a block at a time, which bounds the memory."""
        raise NotImplementedError

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """The point as the user's arrays would store it."""
        return self.packing.rounded(x)

    def caller_at(self, x: np.ndarray, directions: int | None = None) -> Caller:
        """What host ops should know of an evaluation, or of a Jacobian by so many directions."""
        bounded = None if self.box is None else (x, self.box.lower, self.box.upper)
        return Caller(set(map(id, self.weights)), directions=directions, bounded=bounded)

    def name_of(self, entry: int) -> str:
        """What a message calls that entry of the vector."""
        parts = self.packing.split(np.arange(self.start.size) == entry)
        name, part = next(each for each in zip(self.names, parts, strict=True) if each[1].any())
        return f"{name}{np.argwhere(part)[0].tolist() or ''}"


def refuse_half_precision(label: str, users: Mapping[str, str]) -> None:
    """Refuses half precision in a sum of squares. `users` maps each dtype to something that has it."""
    if half := next((dtype for dtype in HALF if dtype in users), None):
        raise RefusedValue.of(
            "solver",
            f"{label} can't tell a minimum from rounding in half precision, and {users[half]} uses "
            f"{half}. Use float32 or float64.",
        )


def refuse_dropout(label: str, remedy: str) -> NoReturn:
    """Refuses dropout in a sum of squares."""
    raise Unsupported.of(
        "solver",
        f"{label} needs residuals that stay the same, but this model draws random numbers, as dropout "
        f"does in training. Call that layer with `training=False`, or use {remedy}.",
    )
