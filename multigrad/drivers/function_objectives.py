"""A plain function, compiled as the objective of `minimize` or of `least_squares`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from multigrad.base import nests
from multigrad.base.arguments import add_hint
from multigrad.drivers.loop import refuse_gradient_through
from multigrad.drivers.unknowns import Unknowns, epsilon_for_squares
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    as_pairs,
    cast,
    dtype_of,
    is_complex,
    is_differentiable,
    is_float,
    is_tensor,
)
from multigrad.host.finite_difference import sharing_differences
from multigrad.optimizers.methods.method import require_room
from multigrad.transforms.arguments import output_of, tensors_of
from multigrad.transforms.jacobians import jacobian
from multigrad.transforms.watch import Watch, in_transform
from multigrad.variables.lifting import standing_in
from multigrad.variables.scope import VariableScope

_HINT = (
    "It gets tensors, which may be traced. For NumPy, use `multigrad.host_op`. For `if` and `for` on "
    "values, pass `run_eagerly=True`."
)


class _Compiled:
    """What the function writes to variables is dropped, so the objective stays the same."""

    def __init__(
        self, fun: Callable[[Any], Any], unknowns: Unknowns, driver: str, eager: bool
    ) -> None:
        self.fun, self.unknowns, self.driver, self.eager = fun, unknowns, driver, eager
        self.dtype = unknowns.packing.dtype
        if in_transform():
            with VariableScope():
                refuse_gradient_through(
                    driver, fun(unknowns.tensors(cast(unknowns.start, self.dtype)))
                )

    def _call(self, vector: Tensor, run: Callable[..., Any] = lambda f, args: f(*args)) -> Any:
        try:
            with standing_in(self.driver, ()):
                return run(self.fun, [self.unknowns.tensors(vector)])
        except Exception as error:
            add_hint(error, f"the function that {self.driver} was given", _HINT)
            raise

    def _compile(self, function: Callable[[Tensor], Any]) -> Callable[[np.ndarray], Any]:
        engine = plugin()
        compiled = engine.compile(function, eager=self.eager)

        def run(x: np.ndarray) -> Any:
            with engine.full_precision():
                return nests.map_leaves(engine.to_numpy, compiled(engine.from_numpy(x)))

        return run


class FunctionObjective(_Compiled):
    def __init__(
        self, fun: Callable[[Any], Any], unknowns: Unknowns, has_aux: bool, eager: bool
    ) -> None:
        super().__init__(fun, unknowns, "minimize", eager)
        self.has_aux, self.is_new, self.one = has_aux, True, cast(1.0, self.dtype)
        self.evaluate = self._compile(self._with_gradient)
        # The point, loss and aux of the last evaluation, and of the lowest.
        self.recent: list[tuple[np.ndarray, float, Any]] = []

    def _with_gradient(self, vector: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        (loss, *aux), pull = plugin().vjp(self._loss_and_aux, [vector])
        return loss, pull([self.one, *[None] * len(aux)])[0], aux

    def _loss_and_aux(self, vector: Tensor) -> list[Tensor]:
        was_new, self.is_new = self.is_new, False
        value = self._call(vector, Watch([vector], []).run) if was_new else self._call(vector)
        loss = output_of(value, self.has_aux)
        if not is_tensor(loss) or len(loss.shape) or not is_float(dtype_of(loss)):
            kind = f" of dtype {dtype_of(loss)}" if is_tensor(loss) else ""
            raise ValueError(
                f"minimize's `fun` returned {nests.outline_of(loss)}{kind}. Return a float scalar made with "
                "`keras.ops`, such as a sum or a mean."
            )
        aux, self.aux_structure = nests.flatten(value[1] if self.has_aux else None)
        return [cast(loss, self.dtype), *tensors_of(aux, self.aux_structure, "aux")]

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient, aux = self.evaluate(x)
        if self.has_aux:
            last = x.copy(), float(loss), aux
            self.recent = [last, min([*self.recent[1:], last], key=lambda each: each[1])]
        return float(loss), gradient

    def aux_at(self, x: np.ndarray) -> Any:
        if not self.has_aux:
            return None
        known = [aux for point, _, aux in self.recent if np.array_equal(point, x)]
        aux = known[0] if known else self.evaluate(x)[2]
        return nests.unflatten(self.aux_structure, list(map(np.array, aux)))


class FunctionSquares(_Compiled):
    """Implements `Squares`. A complex residual counts as two."""

    ridge: np.ndarray | float = 0.0

    def __init__(
        self, fun: Callable[[Any], Any], unknowns: Unknowns, limit: float, eager: bool
    ) -> None:
        super().__init__(fun, unknowns, "least_squares", eager)
        self.limit, self.rounded = limit, unknowns.packing.rounded
        self.epsilon = self._epsilon_with([])
        self.evaluate = self._compile(self._flat)
        self.differentiate = self._compile(jacobian(self._flat, mode="auto"))

    def _epsilon_with(self, residuals: list[Tensor]) -> float:
        users = dict.fromkeys(map(dtype_of, residuals), "a residual")
        return epsilon_for_squares(self.driver, users | dict.fromkeys(self.unknowns.dtypes, "`x0`"))

    def _flat(self, vector: Tensor) -> Tensor:
        leaves = nests.flatten(value := self._call(vector))[0]
        if not leaves or not all(is_tensor(x) and is_differentiable(dtype_of(x)) for x in leaves):
            raise ValueError(
                f"least_squares's `residual` returned {nests.outline_of(value):.200}. Return floats made "
                "with `keras.ops`: a tensor or a nest of them. For NumPy, use `multigrad.host_op`."
            )
        self.epsilon = self._epsilon_with(leaves)
        reals = [as_pairs(x) if is_complex(dtype_of(x)) else x for x in leaves]
        return plugin().join([cast(x, self.dtype) for x in reals])

    def residuals(self, x: np.ndarray) -> np.ndarray:
        residuals = self.evaluate(x)
        if not residuals.size:
            raise ValueError("least_squares's `residual` returned no entries.")
        require_room(
            "least_squares", (residuals.size, x.size), x.itemsize, self.limit, "`minimize`"
        )
        return residuals

    def jacobian(self, x: np.ndarray) -> list[np.ndarray]:
        with sharing_differences(x.size):
            return [self.differentiate(x)]
