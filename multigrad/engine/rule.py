"""What the core hands to a plugin.

A plugin sees flat lists of its engine's tensors. Nests, names, checks and messages stay in the core.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from multigrad.base.errors import Refusal, RefusedValue, Unsupported

Tensor: TypeAlias = Any
Tensors: TypeAlias = Sequence[Tensor]
Gradients: TypeAlias = Sequence[Tensor | None]
"""Gradients, cotangents or tangents, with `None` for zeros."""
Forward = Callable[[Tensors], list[Tensor]]
Backward = Callable[[Tensors, Gradients, Sequence[bool]], list[Tensor | None]]
Pullback = Callable[[Gradients], list[Tensor]]
Seeds = Callable[[list[Tensor]], Gradients]
"""Gives the cotangents for a function's results."""
HostFunction = Callable[[Sequence[np.ndarray], bool], Sequence[np.ndarray]]
"""Takes arrays, and whether the engine will turn an exception into one of its own."""


class ResultSpec(NamedTuple):
    """The shape and dtype of a result that is computed outside the engine."""

    shape: tuple[Any, ...]
    dtype: str


def _keep_inputs(inputs: Tensors, results: Tensors) -> list[Tensor]:
    return list(inputs)


def _none_saved() -> int:
    return 0


@dataclasses.dataclass(eq=False)
class Rule:
    """One call of an op, as pure functions on flat lists.

    Checks, maps and forward mode each make a new rule from another, with `but`.

    Attributes:
        name: The op's name.
        label: Its kind and name, to start a message with.
        forward: Maps the inputs to the results: the outputs, then the saved values that the rules name.
        backward: Maps the residuals, one cotangent per result, and whether each input needs a gradient,
            to one gradient per input. `None` is zero in both.
        residuals: Picks what to keep for `backward` from the inputs and the results. For higher
            derivatives, those results must be the tensors that carry this rule.
        count_saved: How many of the results are saved values. Known once `forward` has run.
        first_call: Whether this kind of call is new, which is the time for checks that cost something.
        is_costly: Whether each gradient costs enough to be worth a call of `backward` that a graph can drop.
        has_effects: Whether `forward` draws or changes state, and so may not be moved out of a loop.
        on_early_backward: To be called if the engine traces `backward` ahead, for any pull that may come.
        on_gradient: To be called before `forward` if a gradient may follow, with whether it may be by each
            input. That makes no result differ, but lets the forward keep its work for the backward.
        refusal: The message of both errors below, if the usual ones would mislead.
    """

    name: str
    label: str
    forward: Forward
    backward: Backward
    residuals: Callable[[Tensors, Tensors], list[Tensor]] = _keep_inputs
    count_saved: Callable[[], int] = _none_saved
    first_call: bool = False
    is_costly: bool = False
    has_effects: bool = False
    on_early_backward: Callable[[], None] | None = None
    on_gradient: Callable[[Sequence[bool]], None] | None = None
    refusal: str | None = None

    def but(self, **fields: Any) -> "Rule":
        """A copy with these fields changed."""
        return Rule(**{name: getattr(self, name) for name in self.__dataclass_fields__} | fields)

    def closure_error(self) -> Refusal:
        """The error for a forward that closes over a tensor being differentiated."""
        if self.refusal:
            return Unsupported.of("derivative", self.refusal)
        return RefusedValue.of(
            "closure",
            f"{self.label} closes over a weight or tensor that is being differentiated, whose gradient "
            "would be lost. Pass it in as an input.",
        )

    def forward_mode_error(self) -> Refusal:
        """The error for the engine's own forward mode."""
        return Unsupported.of(
            "forward-mode",
            self.refusal
            or f"{self.label} has no derivative in the engine's own forward-mode differentiation, which "
            "would not follow its rules. Use `multigrad.jvp`.",
        )


@dataclasses.dataclass(eq=False)
class Caller:
    """A step, derivative or solver that is waiting for host calls, and what it shares with them.

    Attributes:
        trained: The `id`s of the weights that host code may not read, since their gradient is wanted.
        calls_host: Whether a host call has been traced or run for it.
        noisy_op: The label of an op that has given it a random gradient.
        directions: For a whole Jacobian, the number of inputs that it is taken by.
        differences: The finite differences that the rows or columns of that Jacobian share.
        bounded: For a solver with bounds: its point, and the lower and upper bound of each entry.
    """

    trained: Collection[int] = ()
    calls_host: bool = False
    noisy_op: str | None = None
    directions: int | None = None
    differences: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    bounded: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
