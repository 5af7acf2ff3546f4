"""The two ways in which a driver advances an optimizer by one evaluation."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.engine.tensors import cast, dtype_of
from multigrad.optimizers.levenberg_marquardt import LevenbergMarquardt, gradient_refusal
from multigrad.optimizers.methods.box import Box, inside, projected
from multigrad.optimizers.methods.method import Residual, State, Status
from multigrad.optimizers.packing import Packing
from multigrad.optimizers.ready_made import (
    ReadyMade,
    keep_within,
    method_of,
    read_state,
    refuse_features,
    takes_bounds,
    write_state,
)
from multigrad.variables.models import unwrapped

# `minimize` has no model to keep things in between two runs. These hold a ready-made optimizer's
# last point and state, and the variables that any other optimizer was built for.
_states: weakref.WeakKeyDictionary[Any, tuple[np.ndarray, State]] = weakref.WeakKeyDictionary()
_variables: weakref.WeakKeyDictionary[Any, list[keras.Variable]] = weakref.WeakKeyDictionary()


class Progress(NamedTuple):
    best: np.ndarray
    best_loss: float
    stepped: bool
    residual: float
    status: int
    gradient: np.ndarray | None = (
        None  # At the best point, if the residual is its largest free entry.
    )


class Run(Protocol):
    residual_kind: Residual
    failure_reason: str

    def begin(self, x: np.ndarray, loss: float) -> np.ndarray:
        """Returns where to go on from, given the start."""

    def advance(self, x: np.ndarray, g: np.ndarray, loss: float) -> Progress:
        """Takes in an evaluation."""

    def next_point(self) -> np.ndarray:
        """Where to evaluate next. It is asked for only if the run goes on."""

    def refresh(self) -> None:
        """Reads the optimizer's settings again, as a callback may have changed them."""

    def store(self, best: np.ndarray) -> None:
        """Leaves the state with the optimizer, so that a later run from `best` carries on."""


def run_for(
    optimizer: Any,
    x: np.ndarray,
    packing: Packing,
    box: Box | None,
    weights: Sequence[keras.Variable] = (),
) -> Run:
    """The run that starts at `x`. `weights` are a model's, for which `optimizer` is built already."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"`optimizer` must be a Keras optimizer such as LBFGS(), not {optimizer!r}."
        )
    optimizer = unwrapped(optimizer)  # The objective gives gradients that need no unscaling.
    if isinstance(optimizer, LevenbergMarquardt):
        raise gradient_refusal()
    if box is not None and not weights and not takes_bounds(optimizer):
        raise ValueError(f"{type(optimizer).__name__} takes no `bounds`. Use LBFGS.")
    if isinstance(optimizer, ReadyMade):
        keep_within(optimizer, box)
        return MethodRun(optimizer, x, weights)
    return AppliedRun(optimizer, weights or _own_variables(optimizer, x, packing), box)


def _own_variables(optimizer: Any, x: np.ndarray, packing: Packing) -> list[keras.Variable]:
    if not optimizer.built:
        parts = packing.split_and_cast(x.copy())
        _variables[optimizer] = [keras.Variable(part, dtype=dtype_of(part)) for part in parts]
        optimizer.build(_variables[optimizer])
    if [tuple(variable.shape) for variable in _variables.get(optimizer, [])] != packing.shapes:
        raise ValueError("`optimizer` was built for other weights than `x0`. Pass a new one.")
    return _variables[optimizer]


@functools.cache
def _blas() -> Any:
    """Idle BLAS threads spin, and would take the cores from the engine's next evaluation."""
    import threadpoolctl  # Here, since it would slow down `import multigrad`.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class MethodRun:
    """Steps a ready-made optimizer directly, on state that stays in NumPy."""

    def __init__(
        self, optimizer: ReadyMade, x: np.ndarray, weights: Sequence[keras.Variable]
    ) -> None:
        refuse_features(optimizer, "the drivers run it on the plain objective. Use `fit`.", weights)
        self.optimizer, self.method, self.has_model = optimizer, method_of(optimizer), bool(weights)
        if not isinstance(optimizer.learning_rate, keras.Variable):
            raise ValueError(f"{self.method.label} takes a schedule only in `fit`. Pass a number.")
        self.residual_kind = self.method.residual_kind
        self.failure_reason = self.method.failure_reason
        self.state = read_state(optimizer) if self.has_model else self._state_left_at(x)
        self.is_mid_step = False  # If Ctrl-C comes while this is true, the state is unusable.
        self.refresh()

    def _state_left_at(self, x: np.ndarray) -> State:
        point, state = _states.pop(self.optimizer, (x[:0], {}))
        goes_on = state and point.dtype == x.dtype and np.array_equal(point, x)
        return state if goes_on else self.optimizer.initial_state(x.copy())

    def refresh(self) -> None:
        self.learning_rate = float(ops.convert_to_numpy(self.optimizer.learning_rate))

    def store(self, best: np.ndarray) -> None:
        state = self.optimizer.initial_state(best) if self.is_mid_step else self.state
        if self.has_model:
            write_state(self.optimizer, state)
        else:
            _states[self.optimizer] = best, state

    def begin(self, x: np.ndarray, loss: float) -> np.ndarray:
        return self.method.begin(self.state, x, loss, self.optimizer.initial_state).copy()

    def advance(self, x: np.ndarray, g: np.ndarray, loss: float) -> Progress:
        optimizer, state = self.optimizer, self.state
        steps = int(state["steps"])
        known = {"loss": loss, "learning_rate": self.learning_rate}
        self.is_mid_step = True
        try:
            with _blas().limit(limits=1):  # The optimizer's own `step`, which a user may override.
                self.following, _ = optimizer.step(
                    state, x, g, **{name: known[name] for name in optimizer._wanted}
                )
        except FloatingPointError:  # The state's status says that the run has failed.
            self.following = x
        self.is_mid_step = False
        best, best_loss = self.method.best(state, x, loss)
        stepped = int(state["steps"]) > steps
        gradient = state["gradient"] if self.residual_kind is Residual.GRADIENT else None
        residual, status = float(state["residual"]), int(state["status"])
        return Progress(best, best_loss, stepped, residual, status, gradient)

    def next_point(self) -> np.ndarray:
        return self.following.copy()


class AppliedRun:
    """Steps any other Keras optimizer through `apply`, and keeps the best point."""

    residual_kind = Residual.GRADIENT
    failure_reason = "The loss or its gradient is no longer finite. Try a lower learning rate."

    def __init__(
        self, optimizer: Any, variables: Sequence[keras.Variable], box: Box | None
    ) -> None:
        if optimizer.use_ema:
            raise ValueError(
                "The drivers end on the best point, and would ignore the average that `use_ema` "
                "keeps. Turn it off, or use `fit`."
            )
        self.optimizer, self.variables, self.packing = optimizer, variables, Packing(variables)
        self.box = box

    def refresh(self) -> None:
        """The optimizer reads its own settings at each step."""

    def store(self, best: np.ndarray) -> None:
        """The optimizer holds its own state."""

    def begin(self, x: np.ndarray, loss: float) -> np.ndarray:
        self.best, self.best_loss, self.residual, self.is_first = x, loss, np.inf, True
        return x

    def advance(self, x: np.ndarray, g: np.ndarray, loss: float) -> Progress:
        if not (np.isfinite(loss) and np.isfinite(g).all()):
            return Progress(self.best, self.best_loss, False, self.residual, Status.FAILED)
        if loss <= self.best_loss:
            self.best, self.best_loss, self.gradient = x, loss, g.copy()
            self.residual = float(np.abs(projected(self.box, x, g)).max())
        stepped, self.is_first = not self.is_first, False
        self.evaluation = x, g, loss
        return Progress(
            self.best, self.best_loss, stepped, self.residual, Status.RUNNING, self.gradient
        )

    def next_point(self) -> np.ndarray:
        x, g, loss = self.evaluation
        plugin().assign(self.variables, self.packing.split_and_cast(x.copy()))
        gradients = self.packing.split_and_cast(g * (self.optimizer.loss_scale_factor or 1))
        with plugin().replicas.alone():  # The gradient is already that of all the data.
            self.optimizer.scale_loss(cast(loss, self.packing.dtype))
            plugin().compile(self.optimizer.apply, eager=True)(gradients, self.variables)
        return inside(
            self.box, self.packing.join([variable.numpy() for variable in self.variables])
        )
