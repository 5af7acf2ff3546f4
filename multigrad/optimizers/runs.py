"""The two ways in which a driver advances an optimizer by one evaluation."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
from keras import ops
from multigrad.core.discovery import plugin
from multigrad.core.tensors import cast
from multigrad.optimizers.method import Method, State, Status
from multigrad.optimizers.vector import Packing


class Progress(NamedTuple):
    best: np.ndarray
    best_loss: float
    stepped: bool
    residual: float
    status: int


class Run(Protocol):
    residual_name: str
    failure_reason: str

    def begin(self, x: np.ndarray, loss: float) -> np.ndarray:
        """Returns where to go on from, given the start."""

    def advance(self, x: np.ndarray, g: np.ndarray, loss: float) -> Progress:
        """Takes in an evaluation."""

    def next_point(self) -> np.ndarray:
        """Where to evaluate next. It is asked for only if the run goes on."""


@functools.cache
def _blas() -> Any:
    """Idle BLAS threads spin, and would take the cores from the engine's next evaluation."""
    import threadpoolctl  # Here, since it would slow down `import multigrad`.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class MethodRun:
    """Steps a ready-made method directly, on state that stays in NumPy."""

    def __init__(
        self, method: Method, state: State, variables: Sequence[keras.Variable] = ()
    ) -> None:
        method._refuse_features("the drivers run it on the plain objective. Use `fit`.", variables)
        if not isinstance(method.learning_rate, keras.Variable):
            raise ValueError(f"{method._label} takes a schedule only in `fit`. Pass a number.")
        self.method, self.state = method, state
        self.residual_name, self.failure_reason = method._residual_name, method._failure_reason
        self.read_learning_rate()
        self.is_torn = False  # Whether Ctrl-C came in the middle of a step.

    def read_learning_rate(self) -> None:
        self.learning_rate = float(ops.convert_to_numpy(self.method.learning_rate))

    def begin(self, x: np.ndarray, loss: float) -> np.ndarray:
        return self.method._begin(self.state, x, loss).copy()

    def advance(self, x: np.ndarray, g: np.ndarray, loss: float) -> Progress:
        method, state = self.method, self.state
        steps = int(state["steps"])
        known = {"loss": loss, "learning_rate": self.learning_rate}
        self.is_torn = True
        try:
            with _blas().limit(limits=1):
                self.following, _ = method.step(
                    state, x, g, **{name: known[name] for name in method._wanted}
                )
        except FloatingPointError:
            self.following = x
        self.is_torn = False
        best, best_loss = method._best(state, x, loss)
        stepped = int(state["steps"]) > steps
        return Progress(best, best_loss, stepped, float(state["residual"]), int(state["status"]))

    def next_point(self) -> np.ndarray:
        return self.following.copy()


class AppliedRun:
    """Steps any other Keras optimizer through `apply`, and keeps the best point."""

    residual_name = "largest gradient entry"
    failure_reason = "The loss or its gradient is no longer finite. Try a lower learning rate."

    def __init__(self, optimizer: Any, variables: Sequence[keras.Variable]) -> None:
        if optimizer.use_ema:
            raise ValueError(
                "The drivers end on the best point, and would ignore the average that `use_ema` "
                "keeps. Turn it off, or use `fit`."
            )
        self.optimizer, self.variables, self.packing = optimizer, variables, Packing(variables)

    def begin(self, x: np.ndarray, loss: float) -> np.ndarray:
        self.best, self.best_loss, self.residual, self.is_first = x, loss, np.inf, True
        return x

    def advance(self, x: np.ndarray, g: np.ndarray, loss: float) -> Progress:
        if not (np.isfinite(loss) and np.isfinite(g).all()):
            return Progress(self.best, self.best_loss, False, self.residual, Status.FAILED)
        if loss <= self.best_loss:
            self.best, self.best_loss, self.residual = x, loss, float(np.abs(g).max())
        stepped, self.is_first = not self.is_first, False
        self.evaluation = x, g, loss
        return Progress(self.best, self.best_loss, stepped, self.residual, Status.RUNNING)

    def next_point(self) -> np.ndarray:
        x, g, loss = self.evaluation
        plugin().assign(self.variables, self.packing.split_and_cast(x.copy()))
        gradients = self.packing.split_and_cast(g * (self.optimizer.loss_scale_factor or 1))
        with plugin().replicas.alone():  # The gradient is already that of all the data.
            self.optimizer.scale_loss(cast(loss, self.packing.dtype))
            plugin().compile(self.optimizer.apply, eager=True)(gradients, self.variables)
        return self.packing.join([variable.numpy() for variable in self.variables])
