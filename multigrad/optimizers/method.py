"""What the ready-made optimizers share: NumPy state that tells a driver how the run is going."""

import enum
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.core import nests
from multigrad.core.arguments import is_count
from multigrad.core.discovery import plugin
from multigrad.core.tensors import cast
from multigrad.optimizers.flat import FlatOptimizer

State = dict[str, np.ndarray]
MAX_MATRIX_BYTES = 2**30
FEATURES = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "weight_decay",
    "use_ema",
    "gradient_accumulation_steps",
)


class Status(enum.IntEnum):
    RUNNING = 0
    PRECISION_FLOOR = 1
    FAILED = 2


class Fields:
    """A state's entries as attributes. Scalars read as Python numbers, and writes go in place.

    Each value is thus rounded as in a saved file, and a resumed run repeats an unbroken one.
    """

    def __init__(self, state: State) -> None:
        object.__setattr__(self, "_state", state)

    def __getattr__(self, name: str) -> Any:
        value = self._state[name]
        return value if value.ndim else value.item()

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not self._state[name]:
            self._state[name][...] = value


class Method(FlatOptimizer):
    """Its state has `steps` (those accepted), `residual` (for the tolerance) and `status`.

    Saved files hold the entries by position, so their order and the enums' values must not change.
    """

    host = True
    _residual_name: str
    _failure_reason: str

    def __init__(self, learning_rate: Any = 1.0, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)

    def _begin(self, state: State, x: np.ndarray, loss: float) -> np.ndarray:
        """Readies the state for a driver that starts from `x`. Returns where to evaluate first."""
        raise NotImplementedError

    def _best(self, state: State, x: np.ndarray, loss: float) -> tuple[np.ndarray, float]:
        """The point that a driver may show, after the step from `x` with its `loss`."""
        raise NotImplementedError

    def _read_state(self) -> State:
        arrays = [np.array(ops.convert_to_numpy(variable)) for variable in self._state_variables]
        return nests.unflatten(self._form.structure, arrays)

    def _write_state(self, state: State) -> None:
        pairs = zip(nests.flatten(state)[0], self._state_variables, strict=True)
        plugin().assign(self._state_variables, [cast(a.copy(), v.dtype) for a, v in pairs])

    def _refuse_features(self, reason: str, variables: Sequence[keras.Variable] = ()) -> None:
        used = [f"`{name}`" for name in FEATURES if getattr(self, name)]
        used += [f"the constraint on {each.path!r}" for each in variables if each.constraint]
        if used:
            raise ValueError(f"{self._label} can't be combined with {used[0]}: {reason}")

    def _identity(self, x: np.ndarray, limit: int, remedy: str) -> np.ndarray:
        if (size := x.size**2 * x.itemsize) > limit:
            raise ValueError(
                f"{self._label} needs a {x.size:,}-by-{x.size:,} matrix of {size:,} bytes, and "
                f"`max_matrix_bytes` is {limit:,}. Use {remedy}, or raise that limit."
            )
        return np.eye(x.size, dtype=x.dtype)

    def _require_count(self, name: str, value: Any) -> int:
        if not is_count(value):
            raise ValueError(f"{self._label} has `{name}={value!r}`. Pass a positive integer.")
        return int(value)

    def _require_above(self, name: str, value: Any, bound: float) -> float:
        if not isinstance(value, (int, float, np.number)) or not bound < value < np.inf:
            raise ValueError(f"{self._label} has `{name}={value!r}`. Pass a number above {bound}.")
        return float(value)


def scalars(x: np.ndarray, floats: str, integers: str) -> State:
    """Zeros for the space-separated names, and for the entries that every method has."""
    return {
        **{name: np.zeros((), x.dtype) for name in ["residual", *floats.split()]},
        **{name: np.zeros((), "int32") for name in ["steps", "status", *integers.split()]},
    }
