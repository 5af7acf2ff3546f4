"""The ready-made optimizers: each gives Keras, and the drivers, one algorithm from `methods/`."""

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.frames import running_loops
from multigrad.base.keras_internals import Untracked, in_scope, weights_of
from multigrad.engine.host_calls import noisy_gradient_refusal, take_noisy_op
from multigrad.engine.plugin import plugin
from multigrad.engine.tensors import cast
from multigrad.optimizers.bounds import box_of_weights, is_box
from multigrad.optimizers.flat import FlatOptimizer
from multigrad.optimizers.methods import quasi_newton, shor
from multigrad.optimizers.methods.box import Box
from multigrad.optimizers.methods.line_search import Phase
from multigrad.optimizers.methods.method import Method, State, StateView, Status
from multigrad.variables.models import unwrapped

MAX_MATRIX_BYTES = 2**30
_FEATURES = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "weight_decay",
    "use_ema",
    "gradient_accumulation_steps",
)
_KEEPING_THE_BEST = ("save_best_only", "restore_best_weights")
_WHY_NOT = "a line search needs the true loss and gradient at the points that it picks."


class ReadyMade(FlatOptimizer):
    """A flat optimizer whose state and step are those of a `Method`."""

    host = True
    _takes_bounds = False
    _box: Box | None = None  # From the weights' constraints, or from a driver's `bounds`.
    _left: Untracked[tuple[np.ndarray, State] | None] = Untracked(None)

    def __init__(self, learning_rate: Any = 1.0, **kwargs: Any) -> None:
        # An op's forward may make one for `minimize`, and Keras makes no variable inside a scope.
        in_scope(None, super().__init__, learning_rate, **kwargs)

    def _make_method(self) -> Method:
        """Makes the algorithm. It is made at each use, so that it follows the optimizer's attributes."""
        raise NotImplementedError

    def initial_state(self, x: np.ndarray) -> State:
        return self._make_method().initial_state(x)

    def _leave_state_at(self, x: np.ndarray, state: State) -> None:
        """Keeps the state for the next run of `minimize`, which builds no variables to hold it."""
        self._left = Untracked((x, state))

    def _take_state_left_at(self, x: np.ndarray) -> State:
        """The state of the last run if it ended at `x`, and otherwise a new one."""
        left, self._left = self._left.value, Untracked(None)
        if left is not None and left[0].dtype == x.dtype and np.array_equal(left[0], x):
            return left[1]
        return self.initial_state(x.copy())


def read_state(optimizer: ReadyMade) -> State:
    """A NumPy copy of what the optimizer's variables hold."""
    return optimizer._form.arrays_in(optimizer._state_variables)


def write_state(optimizer: ReadyMade, state: State) -> None:
    variables = optimizer._state_variables
    pairs = zip(nests.flatten(state)[0], variables, strict=True)
    plugin().assign(variables, [cast(array.copy(), variable.dtype) for array, variable in pairs])


def refuse_features(
    optimizer: ReadyMade, reason: str, variables: Sequence[keras.Variable] = ()
) -> None:
    """Refuses each of Keras's ways to change a gradient or a step."""
    used = [f"`{name}`" for name in _FEATURES if getattr(optimizer, name)]
    used += [
        f"the constraint on {each.path!r}"
        for each in variables
        if each.constraint and not (optimizer._takes_bounds and is_box(each.constraint))
    ]
    if used:
        raise ValueError(f"{optimizer._label} can't be combined with {used[0]}: {reason}")


class LineSearchOptimizer(ReadyMade):
    """Base of the optimizers with a line search.

    In plain `fit`, the weights hold the point being tried, and the state holds the accepted one.
    """

    def __init__(self, learning_rate: Any = 1.0, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        refuse_features(self, _WHY_NOT)

    def step(
        self, state: State, x: np.ndarray, g: np.ndarray, loss: float, learning_rate: float = 1.0
    ) -> tuple[np.ndarray, State]:
        self._refuse_noisy_gradient(state, g)
        return self._make_method().step(state, x, g, loss, learning_rate)

    def _refuse_noisy_gradient(self, state: State, g: np.ndarray) -> None:
        """Refuses SPSA, if its noise makes the two evaluations of the start give different gradients."""
        noisy, is_repeat = take_noisy_op(), state["phase"] == Phase.CONFIRM
        if noisy and is_repeat and not np.array_equal(g, state["gradient"]):
            raise noisy_gradient_refusal(noisy, "a line search")

    def _call_step(self, *arguments: Any) -> tuple[Any, Any]:
        for fit in running_loops(["fit"], all_threads=True):  # An engine may call from any thread.
            if unwrapped(fit.model.optimizer) is self:
                for callback in fit.local("callbacks").callbacks:
                    self._refuse_keeping_the_best(callback)
        return super()._call_step(*arguments)

    def _refuse_keeping_the_best(self, callback: keras.callbacks.Callback) -> None:
        """Refuses a callback that picks the best weights by a training log, which describes older ones."""
        keeps = any(getattr(callback, name, False) for name in _KEEPING_THE_BEST)
        if keeps and not str(getattr(callback, "monitor", "")).startswith("val_"):
            raise RefusedValue.of(
                "solver",
                f"In `fit`, {type(callback).__name__} would keep the next point that "
                f"{type(self).__name__} tries, and not the one whose logs it saw. Use "
                "`multigrad.fit_full_batch`, or monitor a validation value.",
            )

    def _rounded(self, x: np.ndarray) -> np.ndarray:
        return self._packing.rounded(x) if self.built else x

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        if not any(running_loops(["fit"])):
            return
        # Without this, `fit` would evaluate a start outside the bounds.
        with plugin().setting("outside traces"):
            for weight in filter(lambda each: each.constraint, variables):
                if tuple((value := plugin().read(weight)).shape) == tuple(weight.shape):
                    weight.assign(weight.constraint(value))

    def _check_weights(self, variables: Sequence[keras.Variable]) -> None:
        super()._check_weights(variables)
        refuse_features(self, _WHY_NOT, variables)
        self._box = box_of_weights(variables)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """Puts the accepted point in the weights at the end of `fit`, in place of the last trial."""
        is_failing = sys.exception() is not None
        try:
            self._leave_accepted_point()
        except TypeError:  # A failed step has emptied the variables on JAX. Its error comes first.
            if not is_failing:
                raise
        super().finalize_variable_values(var_list)

    def _leave_accepted_point(self) -> None:
        if self.built and (state := StateView(arrays := read_state(self))).phase != Phase.START:
            weights = self._packing.join([variable.numpy() for variable in weights_of(self)])
            if np.array_equal(weights, state.trial):
                plugin().assign(weights_of(self), self._packing.split_and_cast(state.point.copy()))
            has_tried = not (
                state.phase == Phase.CONFIRM
                or (state.phase == Phase.SEARCH and state.trials == 1 and not state.fallback)
            )
            state.phase = Phase.START
            write_state(self, arrays)
            if not sys.exception():
                self._report_end_of_fit(state, has_tried)

    def _report_end_of_fit(self, state: StateView, has_tried: bool) -> None:
        """Warns of a failed search, or refuses a run that tried nothing, since `fit` returns no status."""
        if state.status == Status.FAILED:
            reason = self._make_method().failure_reason
            warnings.warn(f"{self._label} stopped at its best point. {reason}", stacklevel=2)
        elif state.steps == state.steps_at_start and not has_tried:
            raise RefusedValue.of(
                "solver",
                f"{self._label} has trained nothing: each `fit` spends two evaluations on its start. "
                "Give it more epochs, or use `multigrad.fit_full_batch`.",
            )


@keras.saving.register_keras_serializable("multigrad")
class LBFGS(LineSearchOptimizer):
    """Limited-memory BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994).

    With the last steps and gradient changes as the rows of S and Y, R the upper triangle of SYᵀ, D its
    diagonal, γ = s·y / y·y and u = R⁻¹Sg:

        Hg = γg + SᵀR⁻ᵀ((D + γYYᵀ)u − γYg) − γYᵀu

    An iteration reads the history twice, and costs O(memory·n). With `Bounds` or `NonNeg` it takes
    the direction of L-BFGS-B, in O(memory²·n).

    The line search, which `BFGS` and `SSBroyden` share, meets the strong Wolfe conditions (c₁ = 1e-4,
    c₂ = 0.9) by cubic interpolation. It backs off from values that are not finite, and skips an update with
    bad curvature. It evaluates the start twice, and the accepted point again after a failed search, and
    raises an error if the loss has changed by more than rounding.

    In plain `fit`, each step is one evaluation. `fit` ends on the accepted point, but its callbacks also
    see the trials. So `save_best_only` and `restore_best_weights` must monitor a validation value.

    Args:
        memory: How many steps to remember.
        max_matrix_bytes: A larger R, which is memory-by-memory, is refused.
        **kwargs: `learning_rate`, 1 by default, scales the first trial of each search. Clipping, decay,
            averaging and accumulation are refused, as are constraints other than bounds.

    Examples:
        >>> result = mg.minimize(lambda x: ops.sum((x - 3) ** 2), ops.zeros(2), mg.optimizers.LBFGS())
        >>> result.x.round(4).tolist()
        [3.0, 3.0]
    """

    _takes_bounds = True

    def __init__(
        self, memory: int = 20, *, max_matrix_bytes: int = MAX_MATRIX_BYTES, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.memory = self._require_count("memory", memory)
        self.max_matrix_bytes = self._require_above("max_matrix_bytes", max_matrix_bytes, 0)

    def _make_method(self) -> Method:
        return quasi_newton.LimitedMemory(
            self._label, self._rounded, self.memory, self.max_matrix_bytes, box=self._box
        )


@keras.saving.register_keras_serializable("multigrad")
class BFGS(LineSearchOptimizer):
    """BFGS with a dense H. With v = s/(y·s) − Hy/(y·Hy), and φ = τ = 1:

        H ← (H − Hy(Hy)ᵀ/(y·Hy) + φ(y·Hy)vvᵀ)/τ + ssᵀ/(y·s)

    Args:
        max_matrix_bytes: A larger H is refused.
        **kwargs: As for `LBFGS`, but bounds are refused too.
    """

    def __init__(self, *, max_matrix_bytes: int = MAX_MATRIX_BYTES, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_matrix_bytes = self._require_above("max_matrix_bytes", max_matrix_bytes, 0)

    def _make_method(self) -> Method:
        return quasi_newton.Dense(self._label, self._rounded, self.max_matrix_bytes)


@keras.saving.register_keras_serializable("multigrad")
class SSBroyden(BFGS):
    """Al-Baali's self-scaled Broyden method: the update of `BFGS`, with φ and τ chosen at each step.

    It often ends far lower than BFGS on physics-informed networks (Urbán et al., arXiv 2405.04230).
    Its arguments are those of `BFGS`.
    """

    def _make_method(self) -> Method:
        return quasi_newton.SelfScaled(self._label, self._rounded, self.max_matrix_bytes)


class DilationOptimizer(ReadyMade):
    """Base of Shor's methods. They need no loss, so they accept mini-batches."""

    def __init__(self, memory: int | None, max_matrix_bytes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.memory = memory if memory is None else self._require_count("memory", memory)
        self.max_matrix_bytes = self._require_above("max_matrix_bytes", max_matrix_bytes, 0)

    def step(
        self, state: State, x: np.ndarray, g: np.ndarray, learning_rate: float = 1.0
    ) -> tuple[np.ndarray, State]:
        return self._make_method().step(state, x, g, math.nan, learning_rate)


@keras.saving.register_keras_serializable("multigrad")
class Ellipsoid(DilationOptimizer):
    """Shor's ellipsoid method. With ξ = Bᵀg/|Bᵀg| and β = √((n−1)/(n+1)):

        x ← x − r/(n+1)·Bξ,   B ← B + (β−1)(Bξ)ξᵀ,   r ← r·n/√(n²−1)

    For a convex objective with its minimum within `radius` of the start, the loss is within r|Bᵀg| of
    that minimum. That is what `tolerance` bounds. The default tolerance is multiplied by the first such
    bound, if that is below 1.

    Args:
        radius: The first r.
        memory: Keeps only this many factors of B, in O(memory·n). The bound then no longer holds.
        max_matrix_bytes: A larger dense B is refused.
        **kwargs: `learning_rate`, 1 by default, scales each move. Keras's other standard arguments, such
            as clipping, work only in `fit`, which ends on the last point and not the best.

    Examples:
        >>> kinked = lambda x: ops.sum(ops.abs(x - 1))
        >>> mg.minimize(kinked, ops.zeros(2), mg.optimizers.Ellipsoid(radius=3)).fun < 1e-4
        True
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        memory: int | None = None,
        max_matrix_bytes: int = MAX_MATRIX_BYTES,
        **kwargs: Any,
    ) -> None:
        super().__init__(memory, max_matrix_bytes, **kwargs)
        self.radius = self._require_above("radius", radius, 0)

    def _make_method(self) -> Method:
        return shor.EllipsoidMethod(self._label, self.memory, self.max_matrix_bytes, self.radius)


@keras.saving.register_keras_serializable("multigrad")
class RAlgorithm(DilationOptimizer):
    """Shor's r-algorithm, with an adaptive step h.

    It moves by h along −d, where d = BBᵀg/|Bᵀg|, until the gradient g₊ has d·g₊ ≤ 0. Then, with η the
    unit vector along Bᵀ(g₊ − g):

        B ← B + (1/dilation − 1)(Bη)ηᵀ

    h grows by a tenth at every third move, and shrinks by a tenth if one move was enough. `tolerance`
    bounds the distance covered in an iteration.

    Args:
        dilation: How much each iteration shrinks the space along η.
        memory: Keeps only this many factors of B, in O(memory·n).
        max_matrix_bytes: A larger dense B is refused.
        **kwargs: As for `Ellipsoid`. `learning_rate` is the first h.
    """

    def __init__(
        self,
        *,
        dilation: float = 4.0,
        memory: int | None = None,
        max_matrix_bytes: int = MAX_MATRIX_BYTES,
        **kwargs: Any,
    ) -> None:
        super().__init__(memory, max_matrix_bytes, **kwargs)
        self.dilation = self._require_above("dilation", dilation, 1)

    def _make_method(self) -> Method:
        return shor.RMethod(self._label, self.memory, self.max_matrix_bytes, self.dilation)
