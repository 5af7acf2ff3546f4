"""Robust losses: the fit is SciPy's on data with outliers, and the covariance is Huber's."""

import numpy as np
import pytest
from problems import ROBUST_LOSSES, SPOILED, Problem, T, least_squares, robust_fit
from support import close


def decay(p):
    t, measured = (each.astype(np.real(p[1]).dtype) for each in (T, SPOILED))
    return p[0] * np.exp(-p[1] * t) + p[2] - measured


@pytest.mark.parametrize("bounds", [None, (0, 2.9)])
@pytest.mark.parametrize("f_scale", [0.02, 1])
@pytest.mark.parametrize("loss", ["linear", *ROBUST_LOSSES])
def test_the_fit_its_cost_and_its_residuals_match_scipy_s(loss, f_scale, bounds):
    result = least_squares(Problem(decay, [1, 1, 0.1], bounds), loss, f_scale)
    expected = robust_fit(loss, f_scale, bounds=bounds or (-np.inf, np.inf))
    assert result.success, result.message
    close(result.x, expected.x, 1e-6)
    close(result.residuals, expected.fun, 1e-6)
    close(result.jac, 2 * expected.grad, 1e-5)
    assert result.fun == pytest.approx(2 * expected.cost, rel=1e-10)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
@pytest.mark.parametrize("loss", ROBUST_LOSSES)
def test_float32_reaches_the_fit_in_any_unit(loss, unit):
    problem = Problem(lambda p: unit * decay(p), np.float32([1, 1, 0]))
    result = least_squares(problem, loss, 0.05 * unit)
    assert result.success, result.message
    close(result.x, robust_fit(loss, 0.05).x, 2e-3)


@pytest.mark.parametrize("loss", ROBUST_LOSSES)
def test_residuals_far_below_the_scale_give_the_plain_fit(loss):
    result, expected = (
        least_squares(Problem(decay, [1, 1, 0]), loss, 1e200),
        robust_fit("linear", 1),
    )
    close(result.x, expected.x, 1e-6)
    close(result.covariance, 2 * expected.cost / 27 * np.linalg.inv(expected.jac.T @ expected.jac))


@pytest.mark.parametrize("loss", ROBUST_LOSSES)
def test_the_covariance_predicts_the_scatter_of_fits(loss):
    random, t = np.random.default_rng(0), np.linspace(-1, 1, 200)
    scores = []
    for y in random.normal(size=(100, 200)) * np.where(random.random((100, 200)) < 0.1, 50, 1):
        result = least_squares(Problem(lambda p, y=y: p[0] + p[1] * t - y, [0, 0]), loss)
        scores.append(result.x / np.sqrt(np.diag(result.covariance)))
    assert np.std(scores) == pytest.approx(1, abs=0.15)  # Three of its own standard errors.


@pytest.mark.parametrize("loss", ["huber", "soft_l1"])
def test_a_fit_that_is_nearly_l1_claims_no_small_covariance(loss):
    t, y = np.linspace(-1, 1, 60), 1e4 * np.random.default_rng(0).normal(size=60)
    result = least_squares(Problem(lambda p: p[0] + p[1] * t - y, [0, 0]), loss)
    assert result.covariance[0, 0] > 1e8 / 60  # That of least squares, which nothing beats here.


def test_with_only_outliers_the_covariance_is_infinite():
    result = least_squares(Problem(lambda p: p - [-9, -7, 7, 9], [1.0]), "huber")
    assert result.success and -6 <= result.x[0] <= 6 and np.isinf(result.covariance).all()


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("loss", ROBUST_LOSSES)
def test_a_residual_that_is_not_finite_is_no_outlier(loss, value):
    with pytest.raises(ValueError, match=f"not finite: residual 1 is {value}"):
        least_squares(Problem(lambda p: p + np.array([1, value]), [1.0]), loss)
