"""A function of a nest of tensors, as an `Objective`.

The nest is packed into one real vector, in which a complex entry takes two places. The function is
compiled once: with its gradient for `minimize`, and with its Jacobian for `least_squares`. What it
writes to variables is dropped, and each call makes the same draws, so the objective stays the same.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import add_hint
from multigrad.base.errors import Refusal, Unsupported
from multigrad.base.keras_internals import current_scope, in_scope
from multigrad.base.mode import mode
from multigrad.drivers.objective import (
    Objective,
    refuse_dropout,
    refuse_half_precision,
)
from multigrad.engine.host_calls import waiting_as
from multigrad.engine.plugin import plugin
from multigrad.engine.precision import full_precision
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    as_pairs,
    as_tensors,
    cast,
    coarsest_epsilon,
    dtype_of,
    from_pairs,
    is_complex,
    is_differentiable,
    is_float,
    is_tensor,
    real_dtype,
    refuse_narrowed_float64,
    to_numpy,
)
from multigrad.optimizers.bounds import Bounds, box_of_bounds
from multigrad.optimizers.methods.box import inside
from multigrad.optimizers.methods.method import require_room
from multigrad.optimizers.packing import Packing
from multigrad.transforms.arguments import differentiated_part, tensors_of
from multigrad.transforms.jacobians import hvp, jacobian
from multigrad.transforms.watch import Watch, in_transform, is_differentiated
from multigrad.variables.functional import functional, noticing_dropout
from multigrad.variables.scope import Scope

_HINT = (
    "It gets tensors, which may be traced. For NumPy, use `multigrad.host_op`. For `if` and `for` on "
    "values, pass `run_eagerly=True`."
)


@dataclasses.dataclass
class Layout:
    """Where the arrays of a nest lie in a real vector."""

    structure: nests.Structure
    packing: Packing
    dtypes: list[str]

    def arrays(self, vector: np.ndarray) -> Any:
        """The vector as a nest of new arrays."""
        parts = [
            np.asarray(part @ [1, 1j] if is_complex(dtype) else part).astype(dtype)
            for part, dtype in zip(self.packing.split(vector), self.dtypes, strict=True)
        ]
        return nests.unflatten(self.structure, parts)

    @functools.cached_property
    def pairs(self) -> np.ndarray:
        """The places of each complex entry's two parts."""
        in_pair = np.repeat(list(map(is_complex, self.dtypes)), self.packing.sizes)
        return np.flatnonzero(in_pair).reshape(-1, 2)


class FunctionObjective(Objective):
    """The objective of `fun`, which gives a loss or residuals. `driver` names the caller in errors."""

    def __init__(
        self,
        driver: str,
        fun: Callable[[Any], Any],
        x0: Any,
        bounds: Bounds | None,
        *,
        run_eagerly: bool,
        has_aux: bool = False,
        max_matrix_bytes: float = math.inf,
    ) -> None:
        self.driver, self.fun, self.run_eagerly = driver, fun, run_eagerly
        self.has_aux, self.max_matrix_bytes, self.scope = has_aux, max_matrix_bytes, current_scope()
        leaves, self.structure = nests.flatten(x0)
        paths = nests.paths(self.structure, "x0")
        parts = as_tensors(leaves, lambda index: f"{driver}'s {paths[index]}")
        if not parts or not all(is_differentiable(dtype_of(part)) for part in parts):
            raise TypeError(f"{driver}'s `x0` must hold floats, and is {nests.outline_of(x0)}.")
        if keras.config.floatx() == "float64":
            parts = list(map(_in_64_bits, parts))
        self.dtypes = [dtype_of(part) for part in parts]
        refuse_narrowed_float64(*map(real_dtype, self.dtypes))
        if bounds is not None and any(map(is_complex, self.dtypes)):
            raise TypeError(f"{driver} can't put `bounds` on a complex `x0`. Use real values.")
        # The minimum doesn't move with the start.
        reals = [_as_real(ops.stop_gradient(part)) for part in parts]
        packing = Packing(reals)
        box = box_of_bounds(bounds, self.structure, packing)
        start = np.array(self._to_host(packing.join(reals)))
        super().__init__(inside(box, start), packing, box, names=paths)
        self.layout, self.has_run = Layout(self.structure, packing, self.dtypes), False
        # With `has_aux`: the loss, point and aux of the last evaluation, and of the lowest.
        self.remembered: list[tuple[float, np.ndarray, list[np.ndarray]]] = []
        if in_transform():
            value = Scope().run(fun, self._tensors(cast(self.start, packing.dtype)))
            refuse_gradient_through(driver, value)

    def as_called(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs the user's code in the scope of variables that the driver was called in."""
        return in_scope(self.scope, function, *args)

    def _tensors(self, vector: Tensor) -> Any:
        pairs = zip(self.packing.split_and_cast(vector), self.dtypes, strict=True)
        parts = [from_pairs(part) if is_complex(dtype) else part for part, dtype in pairs]
        return nests.unflatten(self.structure, parts)

    def _call(self, vector: Tensor, watch: Watch | None = None) -> Any:
        fun = self.fun if watch is None else lambda x: watch.run(self.fun, [x])
        try:
            return functional(fun, differentiated_by=self.driver)([], self._tensors(vector)).result
        except Exception as error:
            if not isinstance(error, Refusal):
                add_hint(error, f"the function that {self.driver} was given", _HINT)
            raise

    def _compile(
        self, function: Callable[..., Any], directions: int | None = None
    ) -> Callable[..., Any]:
        engine = plugin()
        compiled = engine.compile(function, "eager" if self.run_eagerly else "many calls")

        def run(*vectors: np.ndarray) -> Any:
            with full_precision(), engine.setting("repeatable"):
                return nests.map_leaves(self._to_host, compiled(*map(engine.as_tensor, vectors)))

        return lambda x, *v: waiting_as(self.caller_at(x, directions), self.as_called, run, x, *v)

    def _to_host(self, tensor: Tensor) -> np.ndarray:
        try:
            return to_numpy(tensor)
        except Exception as error:
            # A host op that has failed also shows here, as another kind of error.
            is_traced = mode().row_marker is not None or plugin().is_tracing()
            if not (is_traced or isinstance(error, (TypeError, NotImplementedError))):
                raise
            raise Unsupported.of(
                "compile",
                f"`multigrad.{self.driver}` needs values, and its problem has none here, as in compiled "
                "code, under `vmap` or while Keras builds a model. Call it in a `multigrad.host_op`.",
            ) from error

    # As a loss.

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient, aux = self._compiled_gradient(x)
        if self.has_aux:
            last = float(loss), x.copy(), aux
            self.remembered = [last, min([*self.remembered[1:], last], key=lambda each: each[0])]
        return float(loss), gradient

    def hvp(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self._compiled_product(x, v)

    @functools.cached_property
    def _compiled_product(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        return self._compile(lambda x, v: hvp(lambda x: self._loss_and_aux(x)[0], [x], [v])[0])

    def aux_at(self, x: np.ndarray) -> Any:
        """What else `fun` returns at `x`. A solver's best point seldom costs another evaluation."""
        if not self.has_aux:
            return None
        known = [aux for _, point, aux in self.remembered if np.array_equal(point, x)]
        aux = known[0] if known else self._compiled_gradient(x)[2]
        return nests.unflatten(self.aux_structure, list(map(np.array, aux)))

    @functools.cached_property
    def _compiled_gradient(self) -> Callable[[np.ndarray], Any]:
        one = cast(1.0, self.packing.dtype)

        def seeds(results: list[Tensor]) -> list[Tensor | None]:
            return [one, *[None] * len(results[1:])]

        def with_gradient(vector: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
            results, pull = plugin().vjp_once(self._loss_and_aux, [vector], seeds)
            return results[0], pull(seeds(results))[0], results[1:]

        return self._compile(with_gradient)

    def _loss_and_aux(self, vector: Tensor) -> list[Tensor]:
        watch = None if self.has_run else Watch([vector], [])  # Once is enough to see a mistake.
        self.has_run = True
        value = self._call(vector, watch)
        loss = differentiated_part(value, self.has_aux)
        if not is_tensor(loss) or len(loss.shape) or not is_float(dtype_of(loss)):
            kind = f" of dtype {dtype_of(loss)}" if is_tensor(loss) else ""
            raise ValueError(
                f"minimize's `fun` returned {nests.outline_of(loss)}{kind}. Return a float scalar made with "
                "`keras.ops`, such as a sum or a mean."
            )
        self.epsilon = coarsest_epsilon([*self.dtypes, dtype_of(loss)])
        aux, self.aux_structure = nests.flatten(value[1] if self.has_aux else None)
        return [cast(loss, self.packing.dtype), *tensors_of(aux, self.aux_structure, "aux")]

    # As a sum of squares.

    def residuals(self, x: np.ndarray) -> np.ndarray:
        parts = self._compiled_residuals(x)
        if not self.has_run:  # A trace may not know their shapes.
            structure, dtypes = self.residual_kinds
            self.residual_layout, self.has_run = Layout(structure, Packing(parts), dtypes), True
        residuals = self.packing.join(parts)
        if not residuals.size:
            raise ValueError("least_squares's `residual` returned no entries.")
        shape = residuals.size, x.size
        require_room(self.driver, shape, x.itemsize, self.max_matrix_bytes, "`minimize`")
        return residuals

    def jacobian(self, x: np.ndarray) -> list[np.ndarray]:
        return [self._compiled_jacobian(x)]

    @functools.cached_property
    def _compiled_residuals(self) -> Callable[[np.ndarray], list[np.ndarray]]:
        self._set_epsilon([])  # Refuses half precision in `x0`, before `fun` can fail on it.
        return self._compile(self._real_residuals)

    @functools.cached_property
    def _compiled_jacobian(self) -> Callable[[np.ndarray], np.ndarray]:
        of_all = jacobian(lambda vector: plugin().join(self._real_residuals(vector)), mode="auto")
        return self._compile(of_all, self.start.size)

    def _real_residuals(self, vector: Tensor) -> list[Tensor]:
        with noticing_dropout(lambda: refuse_dropout(self.driver, "`minimize`")):
            leaves, structure = nests.flatten(value := self._call(vector))
        if not leaves or not all(is_tensor(x) and is_differentiable(dtype_of(x)) for x in leaves):
            raise ValueError(
                f"least_squares's `residual` returned {nests.outline_of(value):.200}. Return floats made "
                "with `keras.ops`: a tensor or a nest of them. For NumPy, use `multigrad.host_op`."
            )
        self._set_epsilon(leaves)
        self.residual_kinds = structure, [dtype_of(x) for x in leaves]
        return [cast(_as_real(x), self.packing.dtype) for x in leaves]

    def _set_epsilon(self, residuals: list[Tensor]) -> None:
        users = dict.fromkeys(map(dtype_of, residuals), "a residual")
        users |= dict.fromkeys(self.dtypes, "`x0`")
        refuse_half_precision(self.driver, users)
        self.epsilon = coarsest_epsilon(users)


def _in_64_bits(x: Tensor) -> Tensor:
    return cast(x, "complex128" if is_complex(dtype_of(x)) else "float64")


def _as_real(x: Tensor) -> Tensor:
    return as_pairs(x) if is_complex(dtype_of(x)) else x


def refuse_gradient_through(driver: str, problem: object) -> None:
    """Refuses a driver if any tensor in the nest `problem` is being differentiated."""
    if is_differentiated(problem):
        raise Unsupported.of(
            "derivative",
            f"No gradient flows through `multigrad.{driver}`, and its problem depends on a value that "
            "is being differentiated. Call it in a solver under `multigrad.implicit`, or use "
            "`multigrad.ops.argmin`. If no gradient is wanted, use `keras.ops.stop_gradient`.",
        )
