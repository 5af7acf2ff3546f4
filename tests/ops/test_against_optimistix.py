"""Values, gradients, Hessians and tangents of each solver against optimistix's, compiled and mapped."""

import multigrad as mg
import jax
import numpy as np
import optimistix as optx
import pytest
from keras import ops
from scipy import optimize
from support import close, tensor
from sweeps import sweep_on

pytestmark = [pytest.mark.extras, pytest.mark.slow]
RANDOM = np.random.default_rng(0)
W, START = np.float32(RANDOM.normal(size=(3, 3))), np.zeros(3, "float32")
ROWS, DIRECTIONS = np.float32(RANDOM.normal(size=(2, 2, 3)))
NEWTON = optx.Newton(1e-6, 1e-6)


def steep(z, a, library=ops):
    """No contraction: z − steep(z) has slopes below −3."""
    return 6 * z + library.tanh(library.matmul(z, W) * a) - a


def bowl(x, a, library=ops):
    return library.sum(library.exp(library.matmul(x, W) / 4) + (x - a) ** 2)


def matrix(x, a, library=ops):
    return library.matmul(x, W) + (4 + a * a) * x


@mg.implicit(steep)
@mg.host_op("(n),(n)->(n)")
def by_scipy(z0, a):
    return optimize.root(steep, z0, (np.float64(a), np)).x


def their_root(fn):
    return lambda a: optx.root_find(fn, NEWTON, START, a).value


their_steep = their_root(lambda z, a: steep(z, a, jax.numpy))
SOLVES = {
    "scipy": (lambda a: by_scipy(START, a), their_steep),
    "root": (lambda a: mg.ops.root(START, (a,), fn=steep), their_steep),
    "argmin": (
        lambda a: mg.ops.argmin(START, (a,), fn=bowl),
        their_root(jax.grad(lambda x, a: bowl(x, a, jax.numpy))),
    ),
    "linear_solve": (
        lambda a: mg.ops.linear_solve(a, (a,), fn=matrix),
        their_root(lambda x, a: matrix(x, a, jax.numpy) - a),
    ),
    "fixed_point": (
        lambda a: mg.ops.fixed_point(START, (a,), fn=lambda z, a: z - steep(z, a) / 6),
        their_steep,
    ),
}


def derivatives(library, solve):
    def all_of(a, v):
        slope = library.grad(lambda a: (solve(a) ** 2)[0])
        curvature, gradient = library.grad(lambda a: ((g := slope(a))[1], g), has_aux=True)(a)
        return *library.jvp(solve, (a,), (v,)), gradient, curvature

    return library.jit(library.vmap(all_of))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.sweep if name != "scipy" else ()) for name in SOLVES],
)
@sweep_on("tensorflow")
def test_derivatives_match(name):
    ours, theirs = SOLVES[name]
    found = derivatives(mg, ours)(tensor(ROWS), tensor(DIRECTIONS))
    with jax.default_matmul_precision("highest"):
        wanted = derivatives(jax, theirs)(ROWS, DIRECTIONS)
    for each, expected in zip(found, wanted, strict=True):
        close(each, expected, 1e-5)
