"""Turns a user's function of nests, which may call layers, into a pure function of one tensor."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import add_hint
from multigrad.base.errors import Refusal
from multigrad.base.keras_internals import (
    InCallContext,
    call_context,
    current_scope,
    mask_of,
    set_mask,
)
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    HALF,
    cast,
    coarsest_epsilon,
    dtype_of,
    is_float,
    is_tensor,
    may_equal,
    widen_half,
    widest,
)
from multigrad.ops.common import refuse, require, require_count, require_positive
from multigrad.ops.solving.equation import Equation, Method, OfUnknown
from multigrad.ops.solving.rule import solution
from multigrad.ops.solving.vectors import epsilon_of
from multigrad.transforms.lifting import lift
from multigrad.variables.functional import functional
from multigrad.variables.reach import Reach
from multigrad.variables.replay import PythonValues
from multigrad.variables.scope import current_value

_ON_LIMIT = ("raise", "nan", "last")


class Limits(NamedTuple):
    """The options that all solves have."""

    tolerance: float
    max_iterations: int
    on_limit: str

    def checked(self, name: str) -> Self:
        require_positive(name, tolerance=self.tolerance)
        require_count(name, max_iterations=self.max_iterations)
        problem = f"needs one of {_ON_LIMIT} as `on_limit`, not {self.on_limit!r}"
        require(self.on_limit in _ON_LIMIT, name, problem)
        return self


class Problem:
    """A call of `fn(z, *params)`, in the form that the solvers take.

    There, z is one tensor of at least 32 bits. The *inputs* hold `params`, their masks, and the values of
    the variables that `fn` reads, so that all get their gradients from one rule.

    Args:
        name: The op's name, for errors.
        labels: What errors call `z0` and `fn`.
        is_scalar: Whether `fn` returns a scalar. Otherwise it returns a nest like z.

    Attributes:
        epsilon: The machine epsilon of the least precision in which `fn` computes.
    """

    def __init__(
        self,
        name: str,
        z0: Any,
        params: Any,
        fn: Callable[..., Any],
        labels: tuple[str, str] = ("z0", "fn"),
        is_scalar: bool = False,
    ) -> None:
        self._name, self._fn, self._label, self._is_scalar = name, fn, labels[1], is_scalar
        given, self._structure = nests.flatten(z0)
        for leaf in given or [None]:
            if not (is_tensor(leaf) and is_float(dtype_of(leaf))):
                refuse(name, f"needs floats as `{labels[0]}`, such as 1.0, not {leaf!r:.60}")
        require(callable(fn), name, f"needs a function or a layer as `{labels[1]}`, not {fn!r:.60}")
        require(isinstance(params, (tuple, list)), name, "needs a tuple as `params`, such as (w,)")
        self._dtypes, self._context = list(map(dtype_of, given)), call_context()
        masks = [mask_of(x) for x in nests.flatten(params)[0]]
        is_widened = any(dtype_of(x) in HALF for x in nests.flatten((given, params))[0])
        parts, params = nests.map_leaves(widen_half, (given, tuple(params)))
        self._wide_dtypes, self._shapes = list(map(dtype_of, parts)), list(map(ops.shape, parts))
        self.start = _join(parts)

        self._returned: set[str] = set()  # The dtypes that `fn` gives.
        python_values = PythonValues(Reach([(labels[1], fn)]))
        self._as_at_first: Callable[[], AbstractContextManager[None]] = nullcontext
        self._pure, self._variables = self._lifted(params, masks, is_widened)
        python_values.forget_changed()
        self._as_at_first = python_values.restored
        # A variable may be assigned to before the backward runs.
        values = [ops.copy(current_value(each)) for each in self._variables]
        self._value_dtypes = list(map(dtype_of, values))
        self.inputs = list(map(widen_half, values)), params, masks
        # Layers in mixed precision round, even if `fn` then widens their results.
        used = self._returned.union(self._dtypes if self._variables else ())
        self.epsilon = coarsest_epsilon([dtype_of(self.start), *used.intersection(HALF)])

    def _lifted(self, params: Any, masks: Any, is_widened: bool) -> Any:
        """Lifts `fn`. This is its first run, so the user's mistakes show here and get a hint."""
        try:
            return lift(self._checked_fn, self.start, params, masks)
        except Refusal:
            raise
        except Exception as error:
            hint = f"Its `{self._label}` gets the unknown and then each parameter, by position."
            if is_widened:
                hint += " Half precision arrives as float32, so join that with a layer's result by `ops.add`."
            add_hint(error, repr(self._name), hint)
            raise

    def fn(self, z: Tensor, inputs: Any) -> Tensor:
        values, params, masks = inputs
        if not values:
            return self._checked_fn(z, params, masks)
        return self._pure(list(map(cast, values, self._value_dtypes)), z, params, masks)

    def run(self, solver: Callable[..., Any], z: Tensor, inputs: Any) -> Tensor:
        """Calls `solver` on the arguments that `fn` would get. The solver may use the same layers as `fn`."""
        values, params, masks = inputs
        in_scope = functional(self._call, self._variables, writes="pass")
        values = list(map(cast, values, self._value_dtypes))
        return self._joined(in_scope(values, solver, z, params, masks).result, z, "solver")

    def solve(
        self,
        residual: OfUnknown,
        method: Method,
        limits: Limits,
        inputs: Any = None,
        **traits: Any,
    ) -> Any:
        """Returns the solution, in the form of `z0`. `traits` are those of `Equation`."""
        tolerance, max_iterations, on_limit = limits.checked(self._name)
        if self.epsilon > epsilon_of(self.start):
            tolerance = max(tolerance, 2 * self.epsilon)
        equation = Equation(
            self._name, residual, method, tolerance, max_iterations, on_limit, **traits
        )
        return self._split(solution(equation, self.start, inputs or self.inputs), self._dtypes)

    def _call(self, function: Callable[..., Any], z: Tensor, params: Any, masks: Any) -> Any:
        """Calls the function with the original `training` and masks, even from the backward pass."""
        leaves, structure = nests.flatten(params)
        for index in (index for index, mask in enumerate(masks) if mask is not None):
            leaves[index] = ops.copy(leaves[index])
            set_mask(leaves[index], masks[index])
        with InCallContext(self._context):
            return function(self._split(z, self._wide_dtypes), *nests.unflatten(structure, leaves))

    def _checked_fn(self, z: Tensor, params: Any, masks: Any) -> Tensor:
        with self._as_at_first():
            returned = self._call(self._fn, z, params, masks)
        if (scope := current_scope()) is not None and scope.would_lose_losses():
            refuse(self._name, f"can't keep a loss that `{self._label}` adds. Add it outside")
        self._returned.update(dtype_of(x) for x in nests.flatten(returned)[0] if is_tensor(x))
        if not self._is_scalar:
            return self._joined(returned, z, self._label)
        if not is_tensor(returned) or len(returned.shape):
            gave = nests.outline_of(returned)
            refuse(
                self._name, f"needs a scalar from `fn`, not {gave}. Sum it, or use `multigrad.vmap`"
            )
        return cast(returned, dtype_of(z))

    def _joined(self, returned: Any, z: Tensor, label: str) -> Tensor:
        """Checks that a nest has the form of z, and joins it into one tensor."""
        old = nests.flatten(like := self._split(z, self._wide_dtypes))[0]
        new = nests.align(self._structure, returned) or [None] * len(old)
        pairs = list(zip(new, old, strict=True))
        if not all(hasattr(y, "shape") and may_equal(y.shape, x.shape) for y, x in pairs):
            wanted = tuple(z.shape) if self._structure == nests.LEAF else nests.outline_of(like)
            gave = nests.outline_of(returned)
            refuse(
                self._name,
                f"needs `{label}` to keep the shape {wanted}, but it gave {gave}. "
                "The start must have the solution's shape",
            )
        return _join([ops.reshape(cast(y, dtype_of(x)), ops.shape(x)) for y, x in pairs])

    def _split(self, joined: Tensor, dtypes: Sequence[str]) -> Any:
        parts = [joined]
        if len(dtypes) > 1:
            ends = itertools.pairwise(itertools.accumulate(map(math.prod, self._shapes), initial=0))
            slices = [joined[start:stop] for start, stop in ends]
            parts = list(map(ops.reshape, slices, self._shapes))
        return nests.unflatten(self._structure, list(map(cast, parts, dtypes)))


def _join(parts: Sequence[Tensor]) -> Tensor:
    dtype = widest(list(map(dtype_of, parts)))
    return parts[0] if len(parts) == 1 else plugin().join([cast(x, dtype) for x in parts])
