"""Levenberg-Marquardt: its steps, its linear systems and when it stops."""

import keras
import numpy as np
import pytest
from multigrad.drivers.solver import Limits, SquaresSolver
from multigrad.optimizers import LevenbergMarquardt
from multigrad.optimizers.methods import gauss_newton, linear_systems
from problems import (
    CLASSICS,
    MEASURED,
    Problem,
    T,
    biggs,
    box,
    chebyquad,
    curve_fit,
    finish,
    least_squares,
)
from scipy import optimize
from support import close


def decay(p):
    t, measured = (each.astype(np.real(p[1]).dtype) for each in (T, MEASURED))
    return p[0] * np.exp(-p[1] * t) + p[2] - measured


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSICS)
def test_the_classic_problems_reach_their_known_minima(name):
    residuals, start, minima = CLASSICS[name]
    result = least_squares(Problem(residuals, start))
    assert result.success and result.status == 0, result.message
    assert any(result.fun == pytest.approx(each, rel=1e-5, abs=1e-20) for each in minima)
    assert result.history == sorted(result.history, reverse=True)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_float32_reaches_scipy_s_fit_at_any_scale(scale):
    problem = Problem(lambda p: scale * decay([p[0] * 1e6, *p[1:]]), np.float32([1e-6, 1, 0]))
    result = least_squares(problem)
    assert result.success
    close(result.x * [1e6, 1, 1], curve_fit()[0], 1e-3)


def test_a_long_step_does_not_strand_a_rate():
    t = np.arange(1.0, 9)
    problem = Problem(lambda p: p[0] * (1 - np.exp(-p[1] * t)) - 500 * (1 - np.exp(-t / 2)), [1, 1])
    close(least_squares(problem).x, [500, 0.5], 1e-8)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_start_on_a_plateau_still_fits_the_other_unknowns(dtype):
    t = np.arange(1, 11, dtype=dtype)
    y = 3 * np.exp(-t / 2) + 10
    result = least_squares(
        Problem(lambda p: p[0] * np.exp(-p[1] * t) + p[2] - y, np.array([1, 50, 0], dtype))
    )
    assert result.fun <= 3.13  # That of the best constant.
    assert result.fun < 1e-9 if result.success else "plateau: at 1, x0[0]" in result.message


def test_columns_that_were_once_huge_make_no_floor():
    result = least_squares(
        Problem(chebyquad, np.float32(np.arange(1, 9) / 0.09)), max_iterations=99
    )
    assert not result.success or result.fun == pytest.approx(3.51687e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("residuals", "start", "minimum"),
    [
        (chebyquad, np.arange(1, 9) / 0.9, 3.51687e-3),
        (biggs, [8, 19, 13, 16, 7, 16], 0),
        (box, [0, 1000, 2000], 0),
        (lambda p: [p[0] * p[1] - 1, p[0] - p[1]], [0, 0], 0),
    ],
    ids=["columns that fade", "weak unknowns", "a plateau", "a saddle"],
)
def test_a_poor_start_reaches_the_minimum(residuals, start, minimum):
    result = least_squares(Problem(residuals, start), max_iterations=300)
    assert result.success, result.message
    assert result.fun == pytest.approx(minimum, rel=1e-5, abs=1e-20)
    assert result.history == sorted(result.history, reverse=True)


def test_a_stall_on_the_kinks_of_a_relu_network_is_a_failure():
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(60, 2)))
    y = np.sin(2 * x[:, 0]) + 0.1 * np.float32(random.normal(size=60))

    def residuals(p):
        z = x @ p[:6].reshape(2, 3) + p[6:9]
        return (z * (z.real > 0)) @ p[9:12] + p[12] - y

    result = least_squares(Problem(residuals, np.float32(random.normal(size=13))))
    lowest = 2 * optimize.least_squares(residuals, np.float64(result.x)).cost
    assert result.fun < 1.01 * lowest if result.success else "Stalled" in result.message


def test_residuals_that_change_between_calls_are_a_failure():
    random = np.random.default_rng(0)
    noisy = Problem(lambda p: p - random.normal(size=2), [9, 9], None, lambda p: np.eye(2))
    result = least_squares(noisy)
    assert not result.success and "other residuals" in result.message


def test_a_rank_deficient_jacobian_converges_and_says_so():
    result = least_squares(Problem(lambda p: decay([p[0] * p[3], p[1], p[2]]), np.ones(5)))
    assert result.success and np.isinf(result.covariance).all() and result.x[4] == 1
    close(result.x[0] * result.x[3], curve_fit()[0][0], 1e-6)


def linear(shape, seed, bounds=None):
    random = np.random.default_rng(seed)
    a, b = np.float32(random.normal(size=shape)), np.float32(random.normal(size=shape[0]))
    problem = Problem(lambda x: a @ x - b, np.zeros(shape[1], "float32"), bounds, lambda x: a)
    return problem, np.float64(a), np.float64(b)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("bounds", [None, (-0.05, 0.1)])
@pytest.mark.parametrize("shape", [(9, 4), (130, 110), (20, 110), (3, 5)])
def test_each_form_of_linear_system_matches_scipy(shape, bounds, seed):
    problem, a, b = linear(shape, seed, bounds)
    result = least_squares(problem)
    assert result.success, result.message
    close(result.fun, 2 * optimize.lsq_linear(a, b, bounds or (-np.inf, np.inf), "bvls").cost, 1e-4)


@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.parametrize("shape", [(9, 4), (30, 110), (151, 110)])
def test_a_ridge_gives_ridge_regression_whether_or_not_the_jacobian_is_kept(
    shape, is_kept, monkeypatch
):
    monkeypatch.setattr(linear_systems, "KEPT_ENTRIES", 10**6 * is_kept)
    problem, a, b = linear(shape, 0)
    problem.ridge = 0.5
    result = least_squares(problem)
    assert result.success
    close(result.x, np.linalg.solve(a.T @ a + 0.5 * np.eye(shape[1]), b @ a), 1e-3)


def test_with_many_unknowns_a_step_is_bent_again_before_another_jacobian(monkeypatch):
    random = np.random.default_rng(0)
    t = np.linspace(-1, 1, 120)[:, None]

    def network(p):
        return np.tanh(t * p[:34] + p[34:68]) @ p[68:] - np.sin(6 * t[:, 0])

    def slopes(p):
        h = np.tanh(t * p[:34] + p[34:68])
        return np.hstack([(1 - h * h) * p[68:] * t, (1 - h * h) * p[68:], h])

    start = random.normal(size=102)
    refined = least_squares(Problem(network, start, None, slopes), max_iterations=30)
    monkeypatch.setattr(gauss_newton, "_MOST_BENDS", 1)
    once = least_squares(Problem(network, start, None, slopes), max_iterations=30)
    assert refined.njev == once.njev and refined.fun < once.fun / 2


def test_the_status_says_why_a_run_stopped():
    def run(f=decay, derivative=None, **limits):
        return least_squares(Problem(f, np.float32([1, 1, 0]), None, derivative), **limits)

    assert run(max_iterations=1).status == 1
    assert np.abs(run(tolerance=0.1).jac).max() <= 0.1 < np.abs(run(max_iterations=0).jac).max()
    assert "precision floor" in run(tolerance=0).message
    at_minimum = run(lambda p: p - [1, 1, 0])
    assert (at_minimum.success, at_minimum.nit, at_minimum.nfev) == (True, 0, 1)
    wrong = run(lambda p: p - 3, lambda p: -np.eye(3))
    assert (wrong.status, wrong.success, wrong.x.tolist()) == (2, False, [1, 1, 0])


@pytest.mark.parametrize("scaled", [True, False])
def test_a_copy_of_the_optimizer_carries_on_with_its_damping(scaled):
    def run(start, optimizer, count):
        problem = Problem(CLASSICS["rosenbrock"][0], np.float32(start))
        return finish(SquaresSolver(problem, Limits(count), optimizer))

    def built(optimizer):
        optimizer.build([keras.Variable([0.0, 0.0])])
        return optimizer

    whole = run([-1.2, 1], built(LevenbergMarquardt(scaled=scaled)), 4)
    half = run([-1.2, 1], first := built(LevenbergMarquardt(scaled=scaled)), 2)
    copy = built(LevenbergMarquardt.from_config(first.get_config()))
    copy.set_weights([each.numpy() for each in first.variables])
    assert run(half.x, copy, 2).history == whole.history[2:] and int(copy.iterations) == 4
    assert run([-1.2, 1], built(LevenbergMarquardt(scaled=not scaled)), 4).history != whole.history


def test_a_large_offset_does_not_hide_the_other_unknowns():
    t, y = np.float32(T), np.float32(1e5 + 3 * np.exp(-0.8 * T))
    result = least_squares(
        Problem(lambda p: p[0] + p[1] * np.exp(-p[2] * t) - y, np.float32([1e5, 2, 1]))
    )
    assert result.success
    np.testing.assert_allclose(result.x - [1e5, 0, 0], [0, 3, 0.8], atol=0.02)


@pytest.mark.parametrize("large", [1e6, 1e12])
@pytest.mark.parametrize("sign", [1, -1], ids=["right", "wrong Jacobian"])
def test_each_unknown_is_judged_by_its_own_size(large, sign):
    target, start = np.float32([large, 1]), np.float32([large, 0])
    result = least_squares(Problem(lambda p: p - target, start, None, lambda p: np.diag([1, sign])))
    assert result.success == (sign == 1)
    close(result.x[1], max(sign, 0), 1e-5)
