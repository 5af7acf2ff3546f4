"""Ready-made solvers: each states an equation and a method, and shares all else with `implicit`."""

from collections.abc import Callable
from typing import Any, ParamSpec

from keras import ops
from multigrad.core.op import Op, declaration_of, op
from multigrad.engine.rule import Tensor
from multigrad.ops.common import require
from multigrad.ops.solving.equation import MOST_ITERATIONS, Equation
from multigrad.ops.solving.iteration import iterate
from multigrad.ops.solving.newton import newton, refine
from multigrad.ops.solving.posing import Limits, Problem
from multigrad.transforms.gradients import grad

P = ParamSpec("P")
_SOLVERS = ("iterate", "anderson")


def _solver(function: Callable[P, Any]) -> Op[P]:
    declared = op(function, name=f"multigrad.{function.__name__}")
    declaration_of(declared).layer_option = "fn"
    return declared


@_solver
def root(
    z0: Any,
    params: Any = (),
    *,
    fn: Callable[..., Any],
    tolerance: float = 1e-6,
    max_iterations: int = MOST_ITERATIONS,
    on_limit: str = "raise",
) -> Any:
    """Solves fn(z, *params) = 0 by Newton's method with a line search, starting from `z0`.

    Derivatives are those of `implicit`, so their memory does not grow with the iterations. A cotangent
    that is not finite gives NaN and no error, as loss scaling expects. On torch, a solve runs
    uncompiled, since its loops depend on the data.

    Short independent rows each get their own line search and their own test. Beyond 32 unknowns, `fn`
    needs forward mode. Beyond 512, an unsymmetric system may fail if its eigenvalues surround zero,
    because the linear solver keeps at most 512 directions, in 2¹⁸ entries.

    Inside your own `jax.jit` or `tf.function`, a failure raises the engine's error, with the same
    message. On JAX, both branches of a `cond` under `vmap` run, so a solve in the unused one can raise.

    Args:
        z0: A tensor or a nest of them. It gets no gradient. Half precision is solved in float32.
        params: A tuple or list of all the tensors that `fn` needs gradients for.
        fn: A pure function that returns a nest like `z`. It needs a backward even if no gradient is
            wanted, because the test of the result uses that. It may be a layer, or call layers, whose
            weights then get gradients. On a `KerasTensor` or in an `OpLayer`, it must be the layer
            itself, so that the model owns its weights.
        tolerance: The error to reach, as a share of the largest entry. Small entries are also settled
            at their own scale. If rounding stops the solver sooner, its result stands if the error is
            below √`tolerance` of the largest entry, or below `tolerance` itself. Layers in half
            precision raise the tolerance to their rounding.
        max_iterations: The limit for the trials of steps and the iterations of linear solves, together.
            The test and the derivatives each get at least 10,000.
        on_limit: What a failure in either pass does. "raise" raises an `ArithmeticError` that names the
            cause, and gives NaN where the engine can't raise. "nan" always gives NaN. "last" gives the
            last iterate untested, which makes `max_iterations` a fixed budget for each pass.

    Examples:
        >>> cubic = mg.ops.root.with_options(fn=lambda z, a: z**3 + z - a)
        >>> z, slope = mg.value_and_grad(lambda a: cubic(0.0, (a,)))(2.0)
        >>> round(float(z), 5), round(float(slope), 5)
        (1.0, 0.25)
    """
    problem = Problem("multigrad.root", z0, params, fn)
    return problem.solve(problem.fn, newton, Limits(tolerance, max_iterations, on_limit))


@_solver
def argmin(
    x0: Any,
    params: Any = (),
    *,
    fn: Callable[..., Any],
    tolerance: float = 1e-6,
    max_iterations: int = MOST_ITERATIONS,
    on_limit: str = "raise",
) -> Any:
    """Finds a local minimum of the scalar fn(x, *params) by Newton's method, starting from `x0`.

    Where `fn` has negative curvature, the method follows that direction (Liu and Roosta, 2022). `fn`
    must be smooth, and a saddle is a failure. The arguments are as for `root`.

    Examples:
        >>> best = mg.ops.argmin.with_options(fn=lambda x, a: ops.exp(x) - a * x)  # It is log(a).
        >>> round(float(mg.grad(lambda a: best(0.0, (a,)))(4.0)), 5)
        0.25
    """
    problem = Problem("multigrad.argmin", x0, params, fn, ("x0", "fn"), is_scalar=True)
    limits = Limits(tolerance, max_iterations, on_limit)

    def gradient(x: Tensor, inputs: Any) -> Tensor:
        return grad(lambda x: problem.fn(x, inputs))(x)

    return problem.solve(gradient, newton, limits, is_symmetric=True, objective=problem.fn)


@_solver
def linear_solve(
    b: Any,
    params: Any = (),
    *,
    fn: Callable[..., Any],
    symmetric: bool = False,
    tolerance: float = 1e-6,
    max_iterations: int = MOST_ITERATIONS,
    on_limit: str = "raise",
) -> Any:
    """Solves fn(x, *params) = b, where `fn` is linear in x, without forming a large matrix.

    `b` gets a gradient too, and x is shaped like it. The other arguments are as for `root`.

    Args:
        symmetric: Whether the matrix equals its transpose. A hard system then needs far less time and memory.

    Examples:
        >>> x = mg.ops.linear_solve(np.float32([3, 8]), (np.float32([3, 4]),), fn=ops.multiply)
        >>> ops.convert_to_numpy(x).tolist()
        [1.0, 2.0]
    """
    name = "multigrad.linear_solve"
    require(
        isinstance(symmetric, bool), name, f"needs True or False as `symmetric`, not {symmetric!r}"
    )
    problem = Problem(name, b, params, fn, ("b", "fn"))

    def product(x: Tensor, inputs: Any) -> Tensor:
        return problem.fn(x, inputs[0])

    def method(equation: Equation, start: Tensor, inputs: Any) -> tuple[Tensor, Tensor]:
        jacobian = equation.jacobian(ops.zeros_like(start), inputs)
        return refine(equation, jacobian, -jacobian.value)

    return problem.solve(
        lambda x, inputs: product(x, inputs) - inputs[1],
        method,
        Limits(tolerance, max_iterations, on_limit),
        (problem.inputs, problem.start),
        is_symmetric=symmetric,
        linear_part=product,
    )


@_solver
def fixed_point(
    z0: Any,
    params: Any = (),
    *,
    fn: Callable[..., Any],
    tolerance: float = 1e-6,
    max_iterations: int = 1000,
    solver: str = "iterate",
    on_limit: str = "raise",
) -> Any:
    """Solves z = fn(z, *params) by iterating from `z0`. A point that repels is a failure.

    The other arguments are as for `root`.

    Args:
        max_iterations: The limit for the calls of `fn`. Convergence is tested every eight calls, so up
            to eight more may run.
        solver: "iterate", or "anderson", which blends the last eight steps. That needs far fewer
            iterations if the slow directions don't rotate, and holds 16 more copies of z.

    Examples:
        >>> root = mg.ops.fixed_point.with_options(fn=lambda z, a: (z + a / z) / 2)
        >>> float(root(1.0, (4.0,))), float(mg.grad(lambda a: root(1.0, (a,)))(4.0))
        (2.0, 0.25)
    """
    name = "multigrad.fixed_point"
    require(solver in _SOLVERS, name, f"needs one of {_SOLVERS} as `solver`, not {solver!r}")
    problem = Problem(name, z0, params, fn)

    def method(equation: Equation, start: Tensor, inputs: Any) -> tuple[Tensor, Tensor]:
        return iterate(equation, lambda z: problem.fn(z, inputs), start, solver == "anderson")

    return problem.solve(
        lambda z, inputs: z - problem.fn(z, inputs),
        method,
        Limits(tolerance, max_iterations, on_limit),
        rounding=problem.epsilon / 2,
    )
