"""A solve with its gradient, over optimistix's on JAX, and its memory as the iterations grow."""

import functools
import subprocess
import sys

import multigrad as mg
import numpy as np
from harness import BACKEND, peak_megabytes, race, report
from keras import ops

TOLERANCE = 1e-5  # For both. In float32, optimistix can't always reach 1e-6.
RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return ops.convert_to_tensor(scale * RANDOM.normal(size=shape), "float32")


def network(z, w, b):
    return z + ops.tanh(ops.matmul(w, z)) - b


def logistic(x, data, penalty):
    return ops.mean(ops.softplus(ops.matmul(data, x) - data[:, 0])) + ops.sum(penalty * x * x)


def gram(x, data, penalty):
    return ops.matmul(ops.matmul(data, x), data) / data.shape[0] + penalty * x


def cell(z, w, x):
    return ops.tanh(ops.matmul(z, w) + x)


def cases(n, rows):
    """Each is our solve, the peer's solves by its best settings, and the parameters."""
    import lineax as lx
    import optimistix as optx
    from jax import eval_shape

    loose = {"rtol": TOLERANCE, "atol": TOLERANCE}
    general, definite = [lx.LU(), lx.GMRES(**loose)], [lx.LU(), lx.CG(**loose)]
    zeros, tags = ops.zeros(n), frozenset([lx.positive_semidefinite_tag])

    def theirs(solve, fn, method, linear, start, **options):
        adjoint = optx.ImplicitAdjoint(linear)
        return lambda *params: (
            solve(
                lambda z, p: fn(z, *p),
                method,
                start,
                params,
                max_steps=1000,
                adjoint=adjoint,
                **options,
            ).value
        )

    def by_lineax(linear, b, *params):
        operator = lx.FunctionLinearOperator(
            lambda x: gram(x, *params), eval_shape(lambda: b), tags
        )
        return lx.linear_solve(operator, b, linear).value

    yield (
        f"root, {n} unknowns",
        lambda *params: mg.ops.root(zeros, params, fn=network, tolerance=TOLERANCE),
        [
            theirs(optx.root_find, network, optx.Newton(**loose, linear_solver=s), s, zeros)
            for s in general
        ],
        (normal(n, n, scale=0.7 / n**0.5), normal(n)),
    )
    data, penalty = normal(4 * n, n), ops.full(n, 0.01)
    yield (
        f"argmin, {n} unknowns",
        lambda *params: mg.ops.argmin(zeros, params, fn=logistic, tolerance=TOLERANCE),
        [
            theirs(optx.minimise, logistic, method(**loose), s, zeros, tags=tags)
            for method in (optx.BFGS, optx.LBFGS)
            for s in definite
        ],
        (data, penalty),
    )
    yield (
        f"linear_solve, {n} unknowns",
        lambda b, *params: mg.ops.linear_solve(
            b, params, fn=gram, symmetric=True, tolerance=TOLERANCE
        ),
        [functools.partial(by_lineax, s) for s in definite],
        (normal(n), data, penalty),
    )
    width = min(n, 128)
    start, method = ops.zeros((rows, width)), optx.FixedPointIteration(**loose)
    yield (
        f"fixed_point, {rows}×{width} unknowns",
        lambda *params: mg.ops.fixed_point(start, params, fn=cell, tolerance=TOLERANCE),
        [theirs(optx.fixed_point, cell, method, s, start) for s in general[rows > 1 :]],
        (normal(width, width, scale=0.9 / width**0.5), normal(rows, width)),
    )


def compare_with_optimistix():
    import jax

    # With a GPU's TF32, the peer never converges.
    jax.config.update("jax_default_matmul_precision", "highest")

    def timed(solve, params):
        both = jax.jit(jax.value_and_grad(lambda p: ops.sum(ops.sin(solve(*p)))))
        return lambda: jax.block_until_ready(both(params))

    for size in ((8, 1), (1024, 256)):
        for title, ours, peers, params in cases(*size):
            runs = dict(enumerate(timed(solve, params) for solve in [ours, *peers]))
            mine = jax.tree.leaves(runs[0]())
            for run in runs.values():  # The same answer, or the times mean nothing.
                for a, b in zip(mine, jax.tree.leaves(run()), strict=True):
                    np.testing.assert_allclose(a, b, atol=1e-2 * float(abs(a).max()))
            own, *others = race(runs, seconds=4).values()
            best = min(others, key=np.median)
            report(f"{title}, time / optimistix ({1e3 * np.median(best):.2f} ms)", own, best, 1.5)


def peak_at(rate):
    """The iterations grow as 1 / (1 − rate)."""

    def solve(w, x):
        return mg.ops.fixed_point(
            0 * x, (w, x), fn=lambda z, w, x: rate * z + (1 - rate) * cell(z, w, x)
        )

    both, params = mg.jit(mg.grad(solve, (0, 1))), (normal(128, 128, scale=0.02), normal(8192, 128))
    return peak_megabytes(lambda: ops.convert_to_numpy(both(*params)[0]))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(peak_at(float(sys.argv[1])))
        sys.exit()
    many, few = (
        float(subprocess.check_output([sys.executable, __file__, rate])) for rate in ("0.97", "0.5")
    )
    report(f"fixed_point, memory at 20 times the iterations ({few:.0f} MB)", many, few, 1.2)
    if BACKEND == "jax":
        compare_with_optimistix()
