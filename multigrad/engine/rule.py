"""What the core hands to a plugin.

A plugin sees flat lists of its engine's tensors. Nests, names, checks and messages stay in the core.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

Tensor: TypeAlias = Any
Pullback = Callable[[Sequence[Tensor | None]], list[Tensor]]
HostFunction = Callable[[Sequence[np.ndarray], bool], Sequence[np.ndarray]]
"""Takes arrays, and whether the engine will turn an exception into one of its own."""


class ResultSpec(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str


def export_refusal(label: str) -> str:
    return (
        f"{label} can't be exported, because it calls Python. Save the model as `.keras`, or write "
        "that part with `keras.ops`."
    )


def state_refusal(label: str, where: str) -> str:
    return f"{label} can't advance its state exactly once inside {where}. Call the layer outside of it."


def draw_refusal(label: str, where: str) -> str:
    return (
        f"{label} can't draw new numbers exactly once inside {where}. Draw them outside, and pass "
        "them in."
    )


def map_refusal(what: str) -> str:
    return (
        f"A function under `multigrad.vmap` must be pure, but this one {what}. Call its layers with "
        "`training=False`, and draw random numbers outside, one row for each call."
    )


def gap_refusal(engine: str, what: str) -> str:
    return (
        f"{engine} has no derivative of {what}. Forward mode and second derivatives both need one. "
        "Write that part with other `keras.ops`, or as an op with a backward of your own."
    )


class Rule(Protocol):
    """One call of an op, as pure functions on flat lists."""

    name: str
    first_call: bool
    """Whether this kind of call is new, which is the time for checks that cost something."""

    @property
    def output_count(self) -> int:
        """How many of the results are outputs. Known once `forward` has run."""

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the results: the outputs, then the saved values that the backward names."""

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        """Picks what to keep for `backward`.

        For higher derivatives, `results` must be the tensors that carry this rule.
        """

    def backward(
        self,
        residuals: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        """Maps one cotangent per result to one gradient per input. `None` is zero in both."""

    def closure_error(self) -> Exception:
        """The error for a forward that closes over a tensor being differentiated."""

    def forward_mode_error(self) -> Exception:
        """The error for the engine's own forward mode."""


class OwnStep(Protocol):
    """A model's `train_step`, `test_step` or `predict_step`, written to assign variables freely."""

    model: Any
    kind: str
    """One of "train", "test" and "predict"."""

    def __call__(self, data: Any) -> Any:
        """Runs the step. Its first run may create the variables of optimizers and metrics."""

    def build(self, data: Any) -> None:
        """Builds the model's layers, if its `call` can. It changes no state."""

    def variables(self) -> list[Any]:
        """All that the step may read or write."""

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the trainer's function for this step, so that a failure changes nothing."""
