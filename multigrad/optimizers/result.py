"""The outcome of a driver's run."""

import dataclasses
from collections.abc import Iterator
from typing import Any

SUCCESS, LIMIT, FAILURE, CALLBACK = 0, 1, 2, 99  # The values of `status`.


@dataclasses.dataclass
class Result:
    """What the drivers return, with SciPy's names. `result["x"]` and `dict(result)` work too.

    Attributes:
        x: The best point, as NumPy arrays shaped like `x0` or the trainable weights.
        fun: The loss there, up to rounding. From `least_squares`: Σr², or the robust cost.
        nit: The number of accepted steps.
        nfev: The number of evaluations of the loss and its gradient, or of the residuals.
        success: Whether the run met its tolerance, or reached a point below which the precision can
            resolve no other. On a kink, a blend of the gradients around it must vanish.
        message: Why the run stopped.
        history: The loss at the start and after each accepted step. It never rises.
        jac: The gradient of `fun` at `x`, shaped like `x`.
        status: 0 for success, 1 for a limit, 2 for a failure and 99 for a stop by a callback.
        aux: With `has_aux`, what else the function returned at `x`, as NumPy arrays.
        covariance: From `least_squares`: fun/(m − n)·(JᵀJ)⁻¹ over the flattened `x`, for m residuals
            and n unknowns. It ignores bounds, and is infinite if J is rank-deficient, or m ≤ n. A robust
            loss puts Huber's Σψ²/mean(ψ′)² in the place of `fun`, where ψ = ρ′·r, at the cost of one more
            Jacobian. The mean leaves out the n residuals that the fit draws to zero, so the estimate is
            infinite if hardly any others are within `f_scale`.
        njev: The number of Jacobians that Levenberg-Marquardt computed.
        residuals: From `least_squares`: what `residual` returns at `x`, as NumPy arrays, whatever
            the loss.
    """

    x: Any
    fun: float = float("nan")
    nit: int = 0
    nfev: int = 0
    success: bool = False
    message: str = "Running."
    history: list[float] = dataclasses.field(default_factory=list, repr=False)
    jac: Any = dataclasses.field(default=None, repr=False)
    status: int = LIMIT
    aux: Any = dataclasses.field(default=None, repr=False)
    covariance: Any = dataclasses.field(default=None, repr=False)
    njev: int = dataclasses.field(default=0, repr=False)
    residuals: Any = dataclasses.field(default=None, repr=False)

    def keys(self) -> list[str]:
        """The names of the fields, so that `dict(result)` works."""
        return [field.name for field in dataclasses.fields(self)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"A Result has no {name!r}. It has {', '.join(self)}.")
        return getattr(self, name)
