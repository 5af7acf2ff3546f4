"""Why a solve can fail. Compiled code carries the cause as an int32 scalar, which is 0 for none.

The plugin's `check` raises on it. That counts as a host call, so the `Step` keeps the model whole.
"""

import enum

from keras import ops
from multigrad.engine.rule import Tensor


class Failure(enum.IntEnum):
    NOT_FINITE = 1
    SINGULAR = enum.auto()
    UNFINISHED = enum.auto()
    STUCK = enum.auto()
    INEXACT = enum.auto()
    NO_MINIMUM = enum.auto()
    REPELS = enum.auto()


CAUSES = {
    Failure.NOT_FINITE: "a value or a slope is not finite. Check the inputs and the start, and whether "
    "the iteration diverges",
    Failure.SINGULAR: "the Jacobian is singular, or too ill-conditioned for this precision. Start "
    "elsewhere, add an equation for any free direction, rescale the unknowns, or use float64. Solve "
    "independent rows of over 8 unknowns under `multigrad.vmap`",
    Failure.UNFINISHED: "it has not converged within `max_iterations`. Raise that, or start closer. "
    "Solve independent rows of over 8 unknowns under `multigrad.vmap`",
    Failure.STUCK: "no step makes progress. `fn` may have a kink there, or no solution near the "
    "start, or rounding may hide it: smooth it, start elsewhere, raise `tolerance`, or use float64",
    Failure.INEXACT: "the result may be off by more than the square root of `tolerance`. The solver has "
    "stopped too soon or solves something else, or rounding hides the solution: use float64, rescale the "
    "unknowns, or raise `tolerance`",
    Failure.NO_MINIMUM: "it ends at a saddle, a maximum or a flat spot, or on an endless slope. Start "
    "elsewhere, or add a penalty that makes the minimum unique",
    Failure.REPELS: "the fixed point repels, so `fn` is no contraction there. Start elsewhere, or find "
    "it with `multigrad.ops.root`",
}


def failure_if(condition: Tensor, failure: Failure) -> Tensor:
    return ops.cast(condition, "int32") * int(failure)


def first_of(*failures: Tensor) -> Tensor:
    """The first failure code that is not 0."""
    first, *others = failures
    return ops.where(ops.equal(first, 0), first_of(*others), first) if others else first
