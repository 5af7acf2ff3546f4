import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from problems import PROBLEMS, c, sum_of_squares
from sample_ops import declare
from sample_optimizers import Momentum
from scipy import optimize
from support import BACKEND, close, compiled, numpy, tensor

LBFGS, BFGS, SSBroyden = mg.optimizers.LBFGS, mg.optimizers.BFGS, mg.optimizers.SSBroyden
Ellipsoid, RAlgorithm = mg.optimizers.Ellipsoid, mg.optimizers.RAlgorithm
QUASI_NEWTON = [LBFGS, BFGS, SSBroyden]


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_known_minima(method, float64):
    for residuals, start, minima in PROBLEMS:
        result = mg.minimize(sum_of_squares(residuals), c(start), method(), tolerance=1e-12)
        assert result.success, (start, result)
        assert any(result.fun == pytest.approx(each, rel=1e-5, abs=1e-12) for each in minima), (
            result
        )
        assert np.all(np.diff(result.history) <= 0)
        assert len(result.history) == result.nit + 1 < result.nfev


def test_lbfgs_needs_about_as_few_evaluations_as_scipy(float64):
    ours = theirs = 0
    for residuals, start, _ in PROBLEMS:
        both = mg.value_and_grad(sum_of_squares(residuals))
        both = both if BACKEND == "torch" else compiled(both)
        theirs += optimize.minimize(
            lambda x, both=both: [numpy(value) for value in both(c(x))],
            np.float64(start),
            jac=True,
            method="L-BFGS-B",
            options={"maxcor": 10, "gtol": 1e-9, "ftol": 0},
        ).nfev
        ours += mg.minimize(sum_of_squares(residuals), c(start), LBFGS(memory=10)).nfev
    assert ours <= 1.2 * theirs


@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_a_loss_that_was_rounded_down_does_not_hold_the_search(method, float64):
    # The loss is 1 + 1e-20 (x - 3)², whose rounding happens to be lowest at the start.
    op = declare(
        lambda x: 1 + 2.0**-51 * ops.cast(ops.any(x != 0), "float64"),
        lambda dy, x: dy * 2e-20 * (x - 3),
    )
    result = mg.minimize(op, c([0]), method(), tolerance=1e-28)
    close(result.x, [3], 1e-2)  # It stops after a few steps that leave the loss as it was.


def test_the_precision_floor(float64):
    def fun(x):
        return 1 + (x - ops.cast(c(1e-4), x.dtype)) ** 2

    close(mg.minimize(fun, c(0)).x, 1e-4, 1e-9)
    result = mg.minimize(fun, tensor(0), tolerance=0)
    assert result.x.dtype == np.float32 and 0 <= result.x < 3e-4
    assert result.success and "precision floor" in result.message
    assert set(result.history) == {1}


@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_it_says_why_it_stopped(method):
    short = mg.minimize(rosenbrock, tensor([-1.2, 1]), method(), max_iterations=5)
    assert (short.nit, short.success, short.message) == (
        5,
        False,
        "Reached the iteration limit of 5.",
    )
    for tolerance in (None, 0):
        full = mg.minimize(rosenbrock, tensor([-1.2, 1]), method(), tolerance=tolerance)
        assert full.success
        close(full.x, [1, 1], 1e-3)
    assert "floor" in full.message


@pytest.mark.parametrize("method", [*QUASI_NEWTON, RAlgorithm, Ellipsoid])
def test_four_short_runs_equal_one_long_one(method):
    optimizer, x, losses = method(), tensor([-1.2, 1]), []
    for _ in range(4):
        result = mg.minimize(rosenbrock, x, optimizer, max_iterations=5)
        x, losses = result.x, losses + result.history
    assert np.all(np.diff(losses) <= 0)
    long = mg.minimize(rosenbrock, tensor([-1.2, 1]), method(), max_iterations=20)
    close(x, long.x, 0)


@pytest.mark.parametrize("method", [*QUASI_NEWTON, RAlgorithm])
@pytest.mark.parametrize("rate", [1, 100])
def test_it_backs_off_from_non_finite_trials(method, rate):
    def fun(x):
        return x - 2 * ops.log(ops.sqrt(x))

    close(mg.minimize(fun, 5.0, method(learning_rate=rate)).x, 1, 1e-3)


def test_a_wrong_gradient_fails_and_leaves_the_point_alone():
    uphill = declare(lambda x: ops.sum(x * x), lambda dy, x: -2 * dy * x)
    result = mg.minimize(uphill, tensor([0.1, 0.7]))
    assert not result.success and "gradient may be wrong" in result.message
    assert result.x.tobytes() == np.float32([0.1, 0.7]).tobytes()
    assert not mg.minimize(lambda x: ops.sum(x), tensor([1]), max_iterations=20).success


def test_nests_callbacks_and_the_progress_bar(capsys):
    def fun(p):
        return ops.sum((p["w"] - 2) ** 4) + (p["b"][0] + 1) ** 2

    seen, x0 = [], {"w": ops.zeros((2, 2)), "b": (3.0,)}
    result = mg.minimize(fun, x0, callback=lambda r: seen.append(r.fun) or r.nit == 3, verbose=1)
    assert (result.message, seen) == ("Stopped by a callback.", result.history[1:])
    assert result.x["w"].shape == (2, 2)
    close(fun(result.x), result.fun)
    assert "3/1000" in capsys.readouterr().out
    assert mg.minimize(fun, x0, max_iterations=0).fun == 80


@pytest.mark.parametrize(
    "make", [lambda: Momentum(0.1, clipvalue=1.0), lambda: keras.optimizers.SGD(0.2)]
)
def test_any_optimizer_can_be_driven(make):
    result = mg.minimize(lambda x: ops.sum((x - 3) ** 2), ops.zeros(2), make(), tolerance=1e-3)
    assert result.success
    close(result.x, [3, 3], 1e-3)


@pytest.mark.parametrize("method", [lambda **kw: Ellipsoid(5.0, **kw), RAlgorithm])
def test_shor_methods_solve_a_linear_program(method, float64):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(12, 4)), random.normal(size=12)
    rows = np.c_[np.r_[a, -a], -np.ones(24)]
    optimum = optimize.linprog(np.eye(5)[4], rows, np.r_[b, -b], bounds=(None, None)).fun

    def worst_error(x):
        return ops.max(ops.abs(ops.sum(c(a) * x, 1) - c(b)))

    result = mg.minimize(worst_error, c(np.zeros(4)), method(), max_iterations=3000)
    assert result.success
    close(result.fun, optimum, 1e-7)
    dense, factored = (
        mg.minimize(worst_error, c(np.zeros(4)), method(memory=k), max_iterations=8)
        for k in (None, 8)
    )
    close(factored.x, dense.x, 1e-9)


@pytest.mark.parametrize("method", [lambda: Ellipsoid(9.0), RAlgorithm])
def test_shor_methods_run_past_convergence_in_float32(method):
    def kinked(x):
        return ops.sum(ops.abs(x - tensor([1, -2, 0.3])) * tensor([1, 10, 3]))

    result = mg.minimize(kinked, ops.zeros(3), method(), tolerance=0, max_iterations=3000)
    assert result.success and "floor" in result.message
    close(result.x, [1, -2, 0.3], 1e-4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.minimize(ops.square, ops.ones(2)), "Return a float scalar"),
        (lambda: mg.minimize(ops.log, -1.0), "starting point.*not finite"),
        (lambda: mg.minimize(ops.square, 1), "must hold floats"),
        (lambda: mg.minimize(ops.square, 1.0, "lbfgs"), "`optimizer` must be"),
        (lambda: mg.minimize(ops.square, 1.0, max_iterations=-1), "`max_iterations`"),
        (lambda: mg.minimize(ops.square, 1.0, tolerance=-1), "`tolerance`"),
        (lambda: mg.minimize(ops.sum, ops.ones(10**5), BFGS()), "40,000,000,000 bytes.*Use LBFGS"),
        (lambda: mg.minimize(ops.sum, ops.ones(9), SSBroyden(max_matrix_bytes=99)), "Use LBFGS"),
        (lambda: mg.minimize(ops.sum, ops.ones(10**5), Ellipsoid()), "memory=k.*LBFGS"),
        (lambda: mg.minimize(ops.square, 1.0, Ellipsoid()), "at least two weights"),
        (lambda: mg.minimize(ops.square, 1.0, RAlgorithm(clipnorm=1.0)), "`clipnorm`"),
        (lambda: LBFGS(clipvalue=1.0), "`clipvalue`: a line search needs"),
        (lambda: BFGS(weight_decay=0.1), "`weight_decay`"),
        (lambda: mg.minimize(ops.square, 1.0, LBFGS(learning_rate=lambda: 1.0)), "schedule only"),
        (lambda: LBFGS(memory=0), "`memory=0`"),
        (lambda: Ellipsoid(radius=-1), "`radius=-1`"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_an_eager_objective_may_branch_in_python():
    def huber(x):
        return (x - 3) ** 2 if abs(x - 3) < 1 else 2 * ops.abs(x - 3) - 1

    close(mg.minimize(huber, tensor(0), run_eagerly=True).x, 3, 1e-4)


def test_a_subclass_s_own_initial_state_is_used():
    class Flattened(Ellipsoid):
        def initial_state(self, x):
            return super().initial_state(x) | {"B": np.diag(np.float32([1, 0]))}

    result = mg.minimize(
        lambda x: ops.sum((x - 1) ** 2), ops.zeros(2), Flattened(3.0), max_iterations=3
    )
    close(result.x, [1, 0])  # The first move is r/(n+1), along the one axis that B leaves.
