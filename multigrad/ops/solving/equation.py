"""An equation, and the one test that every solver's result must pass."""

import dataclasses
from collections.abc import Callable
from typing import Any

from keras import ops
from multigrad.base.errors import Unsupported
from multigrad.engine.plugin import FrozenFile, plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of
from multigrad.ops.common import largest
from multigrad.ops.solving.failures import Failure, failure_if, first_of
from multigrad.ops.solving.matrix import Jacobian
from multigrad.ops.solving.vectors import epsilon_of, generic_like, is_finite, norm, or_one

OfUnknown = Callable[[Tensor, Any], Tensor]  # A function of z and the inputs.
Method = Callable[["Equation", Tensor, Any], tuple[Tensor, Tensor]]
MOST_ITERATIONS = 10_000
_MOST_BLUR = 0.02  # The share of a solution that rounding could move, at worst.
# The residual allowed in the test's solve. One singular direction in 600 has a smaller share of the
# generic vector than this, and goes unnoticed.
_UNSEEN = 0.002


def file_without_solver() -> FrozenFile | None:
    """The export in progress, if its format has no matrix factorizations."""
    file = plugin().frozen_file()
    return None if file is None or file.has_factorizations else file


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    """`residual(z, inputs) = 0`, for one tensor z and a nest of inputs, and the way to solve it.

    Attributes:
        name: The op's name, for errors.
        method: The solver. It maps the equation, a start and the inputs to a result and a `Failure`.
        is_symmetric: Whether the Jacobian by z is symmetric.
        objective: The function to minimize, if the residual is its gradient.
        linear_part: The residual without its constant term, if it is linear in z.
        rounding: The share of z by which the residual may be wrong, even where it is zero.
    """

    name: str
    residual: OfUnknown
    method: Method
    tolerance: float
    max_iterations: int
    on_limit: str
    is_symmetric: bool = False
    objective: OfUnknown | None = None
    linear_part: OfUnknown | None = None
    rounding: float = 0.0

    sought = "solution"

    @property
    def linear_iterations(self) -> int:
        """The limit for the linear solves of the test and the derivatives."""
        is_budget = self.on_limit == "last"
        return self.max_iterations if is_budget else max(self.max_iterations, MOST_ITERATIONS)

    def jacobian(
        self, z: Tensor, inputs: Any, is_transposed: bool = False, **options: Any
    ) -> Jacobian:
        if file := file_without_solver():
            raise Unsupported.of(
                "export",
                f"Op {self.name!r} can't be exported to {file.name}, which can't hold its linear "
                f"solver. Export with `format={file.other_format!r}`, or save the model as `.keras`.",
            )
        linear_part = self.linear_part
        return Jacobian(
            lambda z: self.residual(z, inputs),
            z,
            is_transposed=is_transposed,
            is_symmetric=self.is_symmetric,
            times=None if linear_part is None else lambda v: linear_part(v, inputs),
            **options,
        )

    def precision(self, z: Tensor) -> float:
        """The relative residual to aim for. float64 aims lower, which uncovers errors that it would hide."""
        return max(self.tolerance ** (2 if dtype_of(z) == "float64" else 1), 4 * epsilon_of(z))

    def allowed_error(self, size: Tensor) -> Tensor:
        """What a result of this size may be off by, if rounding or a limit keeps it from `tolerance`."""
        return ops.maximum(self.tolerance**0.5 * size, self.tolerance)

    def failure_at(self, z: Tensor, inputs: Any) -> Tensor:
        """Tests z by an estimate of its error, J⁻¹·residual, and returns a `Failure` code.

        For a generic vector g, u = J⁻ᵀg tells how much each entry of the residual matters (Cao and Petzold,
        2004). That takes no forward mode, and finds a singular J even where the residual is zero.
        """
        jacobian = self.jacobian(z, inputs, True, is_definite=self.objective is not None)
        budget = ops.convert_to_tensor(self.linear_iterations, "int32")
        generic = generic_like(z)
        u, failure, iterations, gain = jacobian.solve(
            generic, _UNSEEN / or_one(norm(generic)), budget
        )
        top, total = jacobian.largest_in_system, jacobian.sum_in_system
        size = ops.maximum(top(z), self.tolerance**0.25 * largest(z))
        allowed = self.allowed_error(size)
        # The sum is the error along g, in which a few entries count for little. The largest term shows
        # those, but is far too large where the terms cancel.
        terms = u * jacobian.value
        overall = ops.abs(total(terms))
        worst = ops.minimum(top(terms), 100 * overall) + self.rounding * top(u * z)
        is_close = (worst <= allowed) & (overall <= allowed * ops.sqrt(total(ops.ones_like(z))))
        # If J is singular only to rounding, so may the residual be zero. The gain shows that even where g
        # has little share in the free direction.
        stretched = ops.where(iterations > 0, u * (gain / or_one(norm(u))), u)
        blur = epsilon_of(z) / 2 * jacobian.pull(stretched * generic) * (z / or_one(size))
        return first_of(
            failure_if(~is_finite(z + jacobian.value), Failure.NOT_FINITE),
            failure,
            failure_if(ops.any(total(blur * blur) > _MOST_BLUR**2), Failure.SINGULAR),
            failure_if(~ops.all(is_close), Failure.INEXACT),
        )
