"""Tells an op what the transforms around it are doing.

Forward mode is two reverse passes. The first pulls zeros back through the function, and is said to
be *transposing*. The second differentiates that pullback by its cotangent, which gives the tangent.
"""

import contextlib
import contextvars
import enum
from collections.abc import Iterator

from multigrad.base.flags import setting
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor


class Pull(enum.Enum):
    """What the running backward pass is for."""

    UNKNOWN = enum.auto()  # No transform of ours has started it.
    GRADIENT = enum.auto()
    FORWARD_MODE = enum.auto()
    IN_PLACE_OF_REVERSE = enum.auto()  # Forward mode, where it must give what reverse mode would.


TRANSPOSING = (Pull.FORWARD_MODE, Pull.IN_PLACE_OF_REVERSE)


current_pull = contextvars.ContextVar("pull", default=Pull.UNKNOWN)
# For each running function that forward mode may go through: the reasons why it can't.
obstacles: contextvars.ContextVar[tuple[list[Exception], ...]] = contextvars.ContextVar(
    "obstacles", default=()
)
# Inside `vmap`: a scalar that is always true, and that the engine takes to differ by row.
row_marker: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("row", default=None)


@contextlib.contextmanager
def pulling(pull: Pull) -> Iterator[None]:
    key, last_key = (
        each.name if each in TRANSPOSING else "" for each in (pull, current_pull.get())
    )
    with (
        setting(current_pull, pull),
        contextlib.nullcontext() if key == last_key else plugin().tracing_for(key),
    ):
        yield


@contextlib.contextmanager
def before_forward_mode() -> Iterator[list[Exception]]:
    """A block around the function. It gives the list of what forward mode must then refuse."""
    found: list[Exception] = []
    with (
        setting(obstacles, (*obstacles.get(), found)),
        pulling(Pull.UNKNOWN),
        plugin().for_forward_mode(),
    ):
        yield found
