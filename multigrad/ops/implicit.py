"""`implicit`: derivatives through a solver of the user's own."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from multigrad.base import nests
from multigrad.core.checks import check_options
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import as_tensors
from multigrad.ops.solving.equation import MOST_ITERATIONS, Equation
from multigrad.ops.solving.posing import Limits, Problem
from multigrad.transforms.arguments import uncompiled


def implicit(
    condition: Callable[..., Any],
    *,
    tolerance: float = 1e-6,
    max_iterations: int = MOST_ITERATIONS,
    on_limit: str = "raise",
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that makes `solver(z0, *params)` differentiable, without differentiating it.

    Derivatives of any order, by `params` and by the weights of layers that `condition` calls, come from
    the implicit function theorem. `z0` gets no gradient. Keyword arguments go to the solver alone, and
    must not be tensors. The solver may call the same layers as `condition`, but no other trainable
    ones.

    The solver's result is tested as that of `ops.root` is. The test can't see that a solver has ended
    beside a multiple root, where there is no derivative.

    Args:
        condition: `condition(z, *params)` is shaped like `z`, and is zero at the solution.
        tolerance: The relative error of a derivative. The solver's result is a failure if its own error
            seems larger than the square root of `tolerance`.
        max_iterations: The limit for each linear solve. Unless `on_limit` is "last", it is at least
            10,000.
        on_limit: As for `ops.root`. With "last", the solver's result is taken on trust.

    Examples:
        >>> @mg.implicit(lambda z, a: z * z - a)
        ... def heron(z, a):
        ...     for _ in range(6):
        ...         z = (z + a / z) / 2
        ...     return z
        >>> float(heron(1.0, 4.0)), float(mg.grad(heron, 1)(1.0, 4.0))
        (2.0, 0.25)
    """
    if not callable(condition):
        raise TypeError(f"`implicit` takes the condition, a function, and not {condition!r:.60}.")
    limits = Limits(tolerance, max_iterations, on_limit).checked("multigrad.implicit")

    def decorate(solver: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(solver):
            raise TypeError(
                f"`implicit(condition)` takes the solver, a function, and not {solver!r:.60}. Write "
                "`@multigrad.implicit(condition)` above the solver."
            )
        name = f"implicit({getattr(solver, '__name__', type(solver).__name__)})"

        @uncompiled
        def solve(z0: Any, /, *params: Any, **options: Any) -> Any:
            check_options(f"Op {name!r}", options)
            leaves, structure = nests.flatten((z0, params))
            if any(isinstance(leaf, keras.KerasTensor) for leaf in leaves):
                raise TypeError(
                    f"Op {name!r} got a symbolic KerasTensor. Call it inside a layer's `call`."
                )
            z0, params = nests.unflatten(
                structure, as_tensors(leaves, lambda _: f"An input of op {name!r}")
            )
            problem = Problem(name, z0, params, condition, labels=("z0", "condition"))

            def method(_: Equation, start: Tensor, inputs: Any) -> tuple[Tensor, Tensor]:
                z = problem.run(functools.partial(solver, **options), start, inputs)
                return z, ops.zeros((), "int32")

            return problem.solve(problem.fn, method, limits)

        return functools.update_wrapper(solve, solver, updated=())

    return decorate
