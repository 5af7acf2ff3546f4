"""What the algorithms share: NumPy state that tells a driver how the run is going."""

import abc
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

State = dict[str, np.ndarray]
NewState = Callable[[np.ndarray], State]


class Status(enum.IntEnum):
    RUNNING = 0
    PRECISION_FLOOR = 1
    FAILED = 2


class StateView:
    """A state's entries as attributes. Scalars read as Python numbers, and writes go in place.

    Each value is thus rounded as it would be in a saved file, so a resumed run repeats an unbroken one.
    """

    def __init__(self, state: State) -> None:
        object.__setattr__(self, "_state", state)

    def __getattr__(self, name: str) -> Any:
        value = self._state[name]
        return value if value.ndim else value.item()

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not self._state[name]:
            self._state[name][...] = value


@dataclasses.dataclass
class Method(abc.ABC):
    """An algorithm, as a state machine that takes one evaluation per step.

    Its state always has `steps` (those accepted), `residual` (for the tolerance) and `status`. Saved
    files hold the entries by position, so their order and the enums' values must not change.
    """

    label: str  # Names the optimizer in errors.
    residual_name: ClassVar[str]
    failure_reason: ClassVar[str]

    @abc.abstractmethod
    def initial_state(self, x: np.ndarray) -> State: ...

    @abc.abstractmethod
    def begin(self, arrays: State, x: np.ndarray, loss: float, new_state: NewState) -> np.ndarray:
        """Readies the state for a driver that starts from `x`. Returns where to evaluate first.

        `new_state` is the optimizer's own `initial_state`, which a user may have overridden.
        """

    @abc.abstractmethod
    def step(
        self, arrays: State, x: np.ndarray, g: np.ndarray, loss: float, learning_rate: float
    ) -> tuple[np.ndarray, State]:
        """Takes in the evaluation at `x`. Returns where to evaluate next, and the state."""

    @abc.abstractmethod
    def best(self, arrays: State, x: np.ndarray, loss: float) -> tuple[np.ndarray, float]:
        """The best point so far, and its loss, after the step from `x`."""

    def _identity(self, x: np.ndarray, limit: float, remedy: str) -> np.ndarray:
        if (size := x.size**2 * x.itemsize) > limit:
            raise ValueError(
                f"{self.label} needs a {x.size:,}-by-{x.size:,} matrix of {size:,} bytes, and "
                f"`max_matrix_bytes` is {int(limit):,}. Use {remedy}, or raise that limit."
            )
        return np.eye(x.size, dtype=x.dtype)


def scalars(x: np.ndarray, floats: str, integers: str) -> State:
    """Zeros for the space-separated names, and for the entries that every method has."""
    return {
        **{name: np.zeros((), x.dtype) for name in ["residual", *floats.split()]},
        **{name: np.zeros((), "int32") for name in ["steps", "status", *integers.split()]},
    }
