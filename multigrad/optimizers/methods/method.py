"""What the algorithms share: NumPy state that tells a driver how the run is going."""

import abc
import dataclasses
import enum
import math
from typing import Any, ClassVar

import numpy as np
from multigrad.base.errors import RefusedValue

State = dict[str, np.ndarray]


class Status(enum.IntEnum):
    RUNNING = 0
    PRECISION_FLOOR = 1
    FAILED = 2


class Residual(enum.Enum):
    """What a tolerance bounds."""

    GRADIENT = "largest gradient entry"
    EXCESS_LOSS = "excess loss r|Bᵀg|"
    DISTANCE = "distance covered in the last iteration"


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
    residual_kind: ClassVar[Residual]
    failure_reason: ClassVar[str]

    @abc.abstractmethod
    def initial_state(self, x: np.ndarray) -> State: ...

    @property
    def passes_kinks(self) -> bool:
        """Whether the method is known to get past a kink that is not a minimum."""
        return False

    def is_stale(self, arrays: State, x: np.ndarray, loss: float) -> bool:
        """Whether a driver that starts from `x` must first reset the state."""
        return False

    @abc.abstractmethod
    def begin(self, arrays: State, x: np.ndarray, loss: float) -> np.ndarray:
        """Readies the state for a driver that starts from `x`. Returns where to evaluate first."""

    @abc.abstractmethod
    def step(
        self, arrays: State, x: np.ndarray, g: np.ndarray, loss: float, learning_rate: float
    ) -> tuple[np.ndarray, State]:
        """Takes in the evaluation at `x`. Returns where to evaluate next, and the state."""

    @abc.abstractmethod
    def best(self, arrays: State, x: np.ndarray, loss: float) -> tuple[np.ndarray, float]:
        """The best point so far, and its loss, after the step from `x`."""

    def _square(self, side: int, x: np.ndarray, limit: float, remedy: str) -> np.ndarray:
        """A matrix of zeros, unless it would take more than `limit` bytes."""
        require_room(self.label, (side, side), x.itemsize, limit, remedy)
        return np.zeros((side, side), x.dtype)

    def _identity(self, x: np.ndarray, limit: float, remedy: str) -> np.ndarray:
        matrix = self._square(x.size, x, limit, remedy)
        np.fill_diagonal(matrix, 1)
        return matrix

    def _history(self, rows: tuple[int, ...], x: np.ndarray) -> np.ndarray:
        """Room for so many vectors like `x`."""
        try:
            return np.zeros((*rows, x.size), x.dtype)
        except MemoryError:
            raise ValueError(
                f"{self.label} has no room for {math.prod(rows) * x.nbytes:,} bytes of history, for "
                f"{x.size:,} weights. Lower `memory`."
            ) from None


def require_room(
    label: str, shape: tuple[int, int], itemsize: int, limit: float, remedy: str
) -> None:
    if (size := math.prod(shape) * itemsize) > limit:
        raise RefusedValue.of(
            "solver",
            f"{label} needs a {shape[0]:,}-by-{shape[1]:,} matrix of {size:,} bytes, and "
            f"`max_matrix_bytes` is {int(limit):,}. Use {remedy}, or raise that limit.",
        )


def scalars(x: np.ndarray, floats: str, integers: str) -> State:
    """Zeros for the space-separated names, and for the entries that every method has."""
    return {
        **{name: np.zeros((), x.dtype) for name in ["residual", *floats.split()]},
        **{name: np.zeros((), "int32") for name in ["steps", "status", *integers.split()]},
    }
