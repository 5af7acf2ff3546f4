"""A solver is one run of one optimizer on an `Objective`. Its caller owns the loop:

    solver = solver_for(optimizer, objective, Limits())   # Evaluates the start.
    while solver.is_running:
        if solver.step():                                 # To the next accepted point.
            solver.judge(stop=callback(solver.result))    # May end the run.
    solver.store()                                        # So that a later run carries on.

The contract:

- `result` describes the best point so far, on flat vectors, even after an exception. It never shows
  a trial, and its loss never rises.
- A solver that was made has a finite start. A refused start changes no variable.
- Only `convergence.py` declares a success.

There are three ways to step. `MethodSolver` runs a ready-made optimizer in NumPy, `KerasSolver` runs
any other through its `apply`, and `SquaresSolver` runs Levenberg-Marquardt on the residuals.
"""

import abc
import dataclasses
import functools
import numbers
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.arguments import is_count
from multigrad.base.keras_internals import weights_of
from multigrad.drivers.convergence import Convergence, Progress, Verdict, judge_squares
from multigrad.drivers.looks import ObjectiveLooks
from multigrad.drivers.objective import Objective
from multigrad.engine.host_calls import raising_original_errors
from multigrad.engine.plugin import plugin
from multigrad.engine.tensors import cast, dtype_of
from multigrad.optimizers.levenberg_marquardt import LevenbergMarquardt, refuse_gradient
from multigrad.optimizers.looks import offering
from multigrad.optimizers.methods import gauss_newton
from multigrad.optimizers.methods.box import inside, projected
from multigrad.optimizers.methods.method import Residual, State, Status
from multigrad.optimizers.methods.robust_losses import RobustLoss
from multigrad.optimizers.ready_made import (
    MAX_MATRIX_BYTES,
    ReadyMade,
    read_state,
    refuse_features,
    write_state,
)
from multigrad.optimizers.result import CALLBACK, FAILURE, LIMIT, SUCCESS, Result
from multigrad.variables.models import unwrapped


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments that all drivers share. `done` counts the iterations of a run that is resumed."""

    max_iterations: int = 1000
    tolerance: float | None = None
    verbose: int = 0
    done: int = 0

    def __post_init__(self) -> None:
        if not is_count(self.max_iterations, least=0):
            raise ValueError(
                f"`max_iterations` must be an integer from 0, not {self.max_iterations!r}."
            )
        tolerance = self.tolerance
        if tolerance is not None and not (
            isinstance(tolerance, numbers.Real) and float(tolerance) >= 0
        ):
            raise ValueError(f"`tolerance` must be None or a number from 0, not {tolerance!r}.")


class Solver(abc.ABC):
    """Counts the steps and ends the run. `__init__` evaluates the start, so a subclass calls it last."""

    def __init__(self, objective: Objective, limits: Limits) -> None:
        self.objective, self.limits = objective, limits
        self.result, self.is_running = Result(objective.start), True
        self.bar = keras.utils.Progbar(
            limits.max_iterations,
            verbose=2 if limits.verbose == 2 else 1,
            stateful_metrics=["loss"],
            unit_name="iteration",
        )
        with raising_original_errors():
            self._start()
            self.result.history = [self.result.fun]
            self._end_if(self._at_limit() or self._verdict())

    @property
    def iteration(self) -> int:
        """The number of accepted steps, with those of the run that this one resumes."""
        return self.limits.done + self.result.nit

    def step(self) -> bool:
        """Evaluates until a step is accepted. Returns False if the run ends first."""
        with raising_original_errors():
            while not self._advance():
                if self._end_if(self._verdict()):
                    return False
        self.result.nit += 1
        self.result.history.append(self.result.fun)
        self._show()
        return True

    def judge(self, stop: bool = False) -> None:
        """After a step, ends the run if it has converged or failed, is told to, or is at its limit."""
        with raising_original_errors():
            verdict = self._verdict()
        told = Verdict(CALLBACK, "Stopped by a callback.") if stop else None
        self._end_if(verdict or told or self._at_limit())

    def refresh(self) -> None:  # noqa: B027
        """Reads the optimizer's settings again, as a callback may have changed them."""

    def store(self) -> None:  # noqa: B027
        """Leaves the state with the optimizer, so that a later run from `result.x` carries on."""

    @abc.abstractmethod
    def _start(self) -> None:
        """Evaluates the start, and writes `fun` and `jac` into the result."""

    @abc.abstractmethod
    def _advance(self) -> bool:
        """Evaluates some more and updates the result. Returns whether a step was accepted."""

    @abc.abstractmethod
    def _verdict(self) -> Verdict | None:
        """Whether the start, or the last advance, has converged or failed."""

    def _at_limit(self) -> Verdict | None:
        if self.iteration < (limit := self.limits.max_iterations):
            return None
        return Verdict(LIMIT, f"Reached the iteration limit of {limit}.")

    def _end_if(self, verdict: Verdict | None) -> bool:
        if verdict is None:
            return False
        result, self.is_running = self.result, False
        result.status, result.message = verdict
        result.success, result.history[-1] = result.status == SUCCESS, result.fun
        self._show()
        return True

    def _show(self) -> None:
        if self.limits.verbose:
            loss = [("loss", self.result.fun)]
            self.bar.update(self.iteration, loss, finalize=not self.is_running)
            if not self.is_running:
                print(self.result.message)


def solver_for(
    optimizer: keras.optimizers.Optimizer, objective: Objective, limits: Limits
) -> Solver:
    """Starts a run. If the objective has weights, the optimizer must be built for them."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"`optimizer` must be a Keras optimizer such as LBFGS(), not {optimizer!r}."
        )
    optimizer = unwrapped(optimizer)  # The objective gives gradients that need no unscaling.
    if isinstance(optimizer, LevenbergMarquardt):
        if not objective.weights:
            refuse_gradient()
        return SquaresSolver(objective, limits, optimizer, optimizer.max_matrix_bytes)
    kind = MethodSolver if isinstance(optimizer, ReadyMade) else KerasSolver
    return kind(objective, limits, optimizer)


class GradientSolver(Solver):
    """What the solvers that evaluate a loss and its gradient share."""

    convergence: Convergence
    progress: Progress | None = None  # Until the optimizer has seen an evaluation.

    def _evaluate_start(self) -> tuple[np.ndarray, float, np.ndarray]:
        loss, g = self.objective(x := self.objective.start)
        if not (np.isfinite(loss) and np.isfinite(g).all()):
            raise ValueError(
                f"At the starting point the objective ({loss}) or its gradient is not finite. "
                f"{gauss_newton.start_advice(self.objective.box, x)}"
            )
        self.result.fun, self.result.jac, self.result.nfev = loss, g.copy(), 1
        return x, loss, g

    def _record(self, progress: Progress, g: np.ndarray) -> bool:
        result, is_lower = self.result, progress.best_loss < self.result.fun
        if is_lower or (progress.stepped and progress.gradient is not None):
            result.jac = np.array(g if progress.gradient is None else progress.gradient)
        if is_lower or progress.stepped:
            result.x, result.fun = progress.best.copy(), progress.best_loss
        self.progress, result.nfev = progress, self.objective.evaluations
        return progress.stepped

    def _verdict(self) -> Verdict | None:
        verdict = None if self.progress is None else self.convergence.judge(self.progress)
        self.result.nfev = self.objective.evaluations
        return verdict


class MethodSolver(GradientSolver):
    """Steps a ready-made optimizer on state that stays in NumPy, which `fit` copies at each step.

    It calls the optimizer's `initial_state` and `step`, not its method's, so a subclass is honoured.
    """

    def __init__(self, objective: Objective, limits: Limits, optimizer: ReadyMade) -> None:
        if objective.box is not None and not objective.weights and not optimizer._takes_bounds:
            raise ValueError(f"{type(optimizer).__name__} takes no `bounds`. Use LBFGS.")
        reason = "the drivers run it on the plain objective. Use `fit`."
        refuse_features(optimizer, reason, objective.weights)
        self.own_box, optimizer._box = optimizer._box, objective.box
        self.optimizer, self.method = optimizer, (method := optimizer._make_method())
        if not isinstance(optimizer.learning_rate, keras.Variable):
            raise ValueError(f"{method.label} takes a schedule only in `fit`. Pass a number.")
        if objective.weights:
            self.state = read_state(optimizer)
            self.earlier_steps = int(optimizer.iterations.numpy())
        else:
            self.state = optimizer._take_state_left_at(objective.start)
        self.is_mid_step = False  # If Ctrl-C comes while this is true, the state is unusable.
        self.convergence = Convergence(
            objective,
            limits.tolerance,
            method.residual_kind,
            method.failure_reason,
            method.passes_kinks,
        )
        self.refresh()
        super().__init__(objective, limits)

    def refresh(self) -> None:
        self.learning_rate = float(ops.convert_to_numpy(self.optimizer.learning_rate))

    def store(self) -> None:
        optimizer, best = self.optimizer, self.result.x
        state = optimizer.initial_state(best) if self.is_mid_step else self.state
        if self.objective.weights:
            _save(optimizer, state, self.earlier_steps + self.result.nit)
        else:
            optimizer._leave_state_at(best, state)
            optimizer._box = self.own_box  # Those of its weights, for a later `fit`.

    def _start(self) -> None:
        self._restart(*self._evaluate_start())

    def _restart(self, x: np.ndarray, loss: float, g: np.ndarray) -> None:
        """Goes on from a point that the method did not choose."""
        if self.method.is_stale(self.state, x, loss):
            self.state.update(self.optimizer.initial_state(x))
        self.following = self.method.begin(self.state, x, loss)
        self.known = (loss, g) if np.array_equal(self.following, x) else None

    def _advance(self) -> bool:
        lower, self.convergence.lower = self.convergence.lower, None
        if lower is not None:
            self._restart(*lower)
        progress, g = self._step_once()
        return self._record(progress if lower is None else progress._replace(stepped=True), g)

    def _step_once(self) -> tuple[Progress, np.ndarray]:
        """Gives the method the evaluation that it asked for. Also returns that gradient."""
        x = self.following.copy()
        (loss, g), self.known = self.known or self.objective(x), None
        optimizer, method, state = self.optimizer, self.method, self.state
        steps = int(state["steps"])
        offered = {"loss": loss, "learning_rate": self.learning_rate}
        named = {name: offered[name] for name in optimizer._wanted}
        self.is_mid_step = True
        try:
            with _blas().limit(limits=1):
                self.following, _ = optimizer.step(state, x, g, **named)
        except FloatingPointError:  # The state's status says that the run has failed.
            self.following = x
        self.is_mid_step = False
        gradient = state["gradient"] if method.residual_kind is Residual.GRADIENT else None
        stepped, status = int(state["steps"]) > steps, int(state["status"])
        best, best_loss = method.best(state, x, loss)
        return Progress(best, best_loss, stepped, float(state["residual"]), status, gradient), g


class KerasSolver(GradientSolver):
    """Steps any Keras optimizer through `apply`, and keeps the best point that it visits."""

    def __init__(
        self, objective: Objective, limits: Limits, optimizer: keras.optimizers.Optimizer
    ) -> None:
        self.optimizer = optimizer
        self.variables = objective.weights or _unknowns_of(optimizer, objective)
        if optimizer.use_ema:
            raise ValueError(
                "The drivers end on the best point, and would ignore the average that `use_ema` "
                "keeps. Turn it off, or use `fit`."
            )
        failure = "The loss or its gradient is no longer finite. Try a lower learning rate."
        self.convergence = Convergence(objective, limits.tolerance, Residual.GRADIENT, failure)
        super().__init__(objective, limits)

    def _start(self) -> None:
        self.last = self._evaluate_start()
        self.progress = self.best = self._progress_at(*self.last)

    def _advance(self) -> bool:
        lower, self.convergence.lower = self.convergence.lower, None
        if lower is None:
            loss, g = self.objective(x := self._apply(*self.last))
        else:
            x, loss, g = lower
        if not (np.isfinite(loss) and np.isfinite(g).all()):
            return self._record(self.best._replace(stepped=False, status=Status.FAILED), g)
        if loss <= self.best.best_loss:
            self.best = self._progress_at(x, loss, g)
        self.last = x, loss, g
        return self._record(self.best, g)

    def _verdict(self) -> Verdict | None:
        if self.progress is not None and self.progress.status == Status.FAILED:
            return Verdict(FAILURE, self.convergence.failure_reason)
        return super()._verdict()

    def _progress_at(self, x: np.ndarray, loss: float, g: np.ndarray) -> Progress:
        largest = float(np.abs(projected(self.objective.box, x, g)).max())
        return Progress(x, loss, True, largest, Status.RUNNING, g.copy())

    def _apply(self, x: np.ndarray, loss: float, g: np.ndarray) -> np.ndarray:
        optimizer, packing = self.optimizer, self.objective.packing
        plugin().assign(self.variables, packing.split_and_cast(x.copy()))
        gradients = packing.split_and_cast(g * (optimizer.loss_scale_factor or 1))
        looks = ObjectiveLooks(self.objective, self.variables, x)
        with plugin().replicas.alone(), offering(looks):  # Its gradients are those of all the data.
            optimizer.scale_loss(cast(loss, packing.dtype))
            plugin().compile(optimizer.apply, "eager")(gradients, self.variables)
        return inside(self.objective.box, packing.join([each.numpy() for each in self.variables]))


class SquaresSolver(Solver):
    """Runs Levenberg-Marquardt. A model's `optimizer` holds the damping from one run to the next."""

    def __init__(
        self,
        objective: Objective,
        limits: Limits,
        optimizer: LevenbergMarquardt | None = None,
        max_matrix_bytes: float = MAX_MATRIX_BYTES,
        robust: RobustLoss | None = None,
    ) -> None:
        self.optimizer, self.status = optimizer, Status.RUNNING
        if optimizer is None:
            label, state = "least_squares", gauss_newton.initial_state(objective.start)
        else:
            label, state = "LevenbergMarquardt", read_state(optimizer)
            self.earlier_steps = int(optimizer.iterations.numpy())
        is_scaled = optimizer is None or optimizer.scaled
        self.descent = gauss_newton.Descent(
            label, objective, state, objective.box, is_scaled, max_matrix_bytes, robust
        )
        super().__init__(objective, limits)

    def store(self) -> None:
        if self.optimizer is not None:
            _save(self.optimizer, self.descent.arrays, self.earlier_steps + self.result.nit)

    def add_covariance(self) -> None:
        with raising_original_errors(), np.errstate(all="ignore"):
            self.result.covariance = self.descent.covariance()
        self._report()

    def _start(self) -> None:
        with np.errstate(all="ignore"):
            self.descent.start(self.objective.start)
        self._report()

    def _advance(self) -> bool:
        before = self.descent.here
        with np.errstate(all="ignore"):
            self.status = self.descent.step()
        self._report()
        return self.descent.here is not before

    def _verdict(self) -> Verdict | None:
        verdict = judge_squares(self.objective, self.descent, self.status, self.limits.tolerance)
        self._report()
        return verdict

    def _report(self) -> None:
        result, descent = self.result, self.descent
        result.x, result.fun, result.jac = descent.here.x, descent.here.loss, descent.here.gradient
        result.nfev, result.njev = descent.evaluations, descent.jacobians
        if self.optimizer is None:  # A model's are weighted, and in no shape that its user knows.
            result.residuals = descent.here.raw


def _save(optimizer: ReadyMade, state: State, iterations: int) -> None:
    write_state(optimizer, state)
    optimizer.iterations.assign(iterations)


class Unknown(keras.Variable):
    """A variable made for a part of `x0`. The type tells it from a weight, which must not be moved."""


def _unknowns_of(optimizer: keras.optimizers.Optimizer, objective: Objective) -> list[Unknown]:
    """Returns the variables that stand for `x0`. The optimizer is built on new ones at its first use."""
    if not optimizer.built:
        parts = objective.packing.split_and_cast(objective.start.copy())
        optimizer.build([Unknown(part, dtype=dtype_of(part)) for part in parts])
    unknowns = [each for each in weights_of(optimizer) if isinstance(each, Unknown)]
    if [tuple(each.shape) for each in unknowns] != objective.packing.shapes:
        raise ValueError("`optimizer` was built for other weights than `x0`. Pass a new one.")
    return unknowns


@functools.cache
def _blas() -> Any:
    """Returns the controller that limits BLAS, whose idle threads would take cores from the engine."""
    import threadpoolctl  # Here, since it would slow down `import multigrad`.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")
