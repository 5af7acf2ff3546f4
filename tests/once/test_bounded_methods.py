"""L-BFGS-B and Levenberg-Marquardt within bounds."""

import numpy as np
import pytest
from problems import (
    CLASSICS,
    MEASURED,
    Problem,
    T,
    curve_fit,
    least_squares,
    minimize,
    rosenbrock,
    sum_of_squares,
)
from scipy import optimize
from support import close

_random = np.random.default_rng(0)
A, B = _random.normal(size=(60, 40)), _random.normal(size=60)


def obstacle(x):
    """A string under load, which rests on the bound in its middle."""
    return np.sum(np.diff(x, prepend=0, append=0) ** 2) + np.sum(x) / 128


def classic(name):
    residuals, start, _ = CLASSICS[name]
    return sum_of_squares(residuals), start


BOUNDED = {
    "obstacle": (obstacle, [0] * 50, -0.5, np.inf),
    "rosenbrock": (rosenbrock, [-1.2, 1], -2, [0.5, 2]),
    "long rosenbrock": (rosenbrock, [3] * 25, [1.1, -9] * 12 + [1.1], 100),
    "inactive": (rosenbrock, [-1.2, 1], -5, 5),
    "non-negative fit": (lambda x: np.sum((A @ x - B) ** 2), [1] * 40, 0, np.inf),
    "box": (*classic("box"), [0, 5, 0], [2, 9.5, 20]),
    "powell": (*classic("powell"), [0.1, -20, -1, -1], [100, 20, 1, 50]),
    "wood": (*classic("wood"), -100, [0, 10, 100, 100]),
    "watson": (*classic("watson"), [-0.1, 0, -1, -1, -1, -1], [100, 0.9, 0.1, 0, 0, 0]),
    "penalty": (*classic("penalty"), [0, 1, 0, 0, 0, 1, 0, 0, 0, 1], 100),
}


def stayed_inside(problem):
    return (problem.box.clip(np.array(problem.seen)) == problem.seen).all()


@pytest.mark.parametrize("name", BOUNDED)
def test_lbfgs_matches_scipy_s_in_few_evaluations(name):
    f, start, *bounds = BOUNDED[name]
    theirs = optimize.minimize(
        Problem(f, start),
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(*bounds),
        options={"gtol": 1e-5, "ftol": 0},
    )
    ours = minimize(Problem(f, start, bounds), tolerance=1e-5)
    assert ours.success and ours.fun == pytest.approx(theirs.fun, rel=1e-7, abs=1e-8)
    assert ours.nfev <= 1.5 * theirs.nfev
    assert minimize(problem := Problem(f, start, bounds)).success and stayed_inside(problem)


def test_a_curve_fit_matches_scipy_s_and_stays_inside():
    bounds = [0, 1, -np.inf], [2.9, 5, np.inf]
    problem = Problem(lambda p: p[0] * np.exp(-p[1] * T) + p[2] - MEASURED, [9, -1, 0], bounds)
    result = least_squares(problem)
    close(result.x, curve_fit(bounds=bounds)[0], 1e-6)
    assert result.success and result.x[1] == 1 and stayed_inside(problem)


@pytest.mark.parametrize("edge", [0, 1])
def test_a_minimum_on_a_bound_where_the_slope_is_infinite_is_found(edge):
    problem = Problem(
        lambda p: [np.sqrt(p[0] - edge) + 1, np.exp(p[1]) - 20],
        np.float32([edge + 1, 2]),
        (edge, np.inf),
        lambda p: np.diag([0.5 / np.sqrt(p[0] - edge), np.exp(p[1])]),
    )
    result = least_squares(problem)
    assert result.success, result.message
    close(result.x, [edge, np.log(20)], 1e-3)


@pytest.mark.parametrize("start", [[4, 0.5], [1, -4], [9, -0.3]])
def test_a_step_onto_an_infinite_slope_does_not_stay_there(start):
    problem = Problem(
        lambda p: [np.sqrt(p[0]) - p[1], 10 * (np.exp(0.5 - p[1]) - 1)],
        np.float32(start),
        ([0, -np.inf], np.inf),
        lambda p: [[0.5 / np.sqrt(p[0]), -1], [0, -10 * np.exp(0.5 - p[1])]],
    )
    result = least_squares(problem)
    assert result.success, result.message
    close(result.x, [0.25, 0.5], 1e-4)
