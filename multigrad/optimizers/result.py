"""The outcome of a driver's run."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Result:
    """What `minimize` and `fit_full_batch` return, with SciPy's names.

    Attributes:
        x: The best point, as NumPy arrays shaped like `x0` or the trainable weights.
        fun: The loss there.
        nit: The number of accepted steps.
        nfev: The number of evaluations of the loss and its gradient.
        success: Whether the tolerance or the precision floor was reached.
        message: Why the run stopped.
        history: The loss at the start and after each accepted step. It never rises.
    """

    x: Any
    fun: float = float("nan")
    nit: int = 0
    nfev: int = 0
    success: bool = False
    message: str = "Running."
    history: list[float] = dataclasses.field(default_factory=list, repr=False)
