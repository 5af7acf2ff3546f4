"""L-BFGS, BFGS and SSBroyden, and the line search that they share."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from multigrad.optimizers import BFGS, LBFGS, RAlgorithm, SSBroyden
from multigrad.optimizers.methods.method import StateView
from multigrad.optimizers.methods.quasi_newton import LimitedMemory
from problems import CLASSICS, Problem, minimize, sum_of_squares
from scipy import optimize
from support import close

QUASI_NEWTON = [LBFGS, BFGS, SSBroyden]


@pytest.mark.parametrize("name", CLASSICS)
@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_the_classic_problems_reach_their_known_minima(method, name):
    residuals, start, minima = CLASSICS[name]
    result = minimize(Problem(sum_of_squares(residuals), start), method(), tolerance=1e-12)
    assert result.success, result
    assert any(result.fun == pytest.approx(each, rel=1e-5, abs=1e-12) for each in minima), result
    assert np.all(np.diff(result.history) <= 0)
    assert len(result.history) == result.nit + 1 < result.nfev


def test_lbfgs_needs_about_as_few_evaluations_as_scipy():
    ours = theirs = 0
    for residuals, start, _ in CLASSICS.values():
        problem = Problem(sum_of_squares(residuals), start)
        ours += minimize(problem, LBFGS(memory=10)).nfev
        options = {"maxcor": 10, "gtol": 1e-9, "ftol": 0}
        theirs += optimize.minimize(
            problem, problem.start, jac=True, method="L-BFGS-B", options=options
        ).nfev
    assert ours <= 1.2 * theirs


@settings(max_examples=10)
@given(st.integers(1, 4), st.integers(1, 9), st.integers(0, 99))
def test_the_compact_form_is_the_bfgs_update_of_the_last_pairs(memory, count, seed):
    random = np.random.default_rng(seed)
    method, curvature = LimitedMemory("L-BFGS", lambda x: x, memory, 2**30), random.uniform(1, 9, 6)
    state = StateView(method.initial_state(np.zeros(6)))
    steps = random.normal(size=(count, 6))
    for s in steps:
        method._learn(state, s, curvature * s, state.gradient + curvature * s, 1.0)
        state.gradient, state.pairs = state.gradient + curvature * s, state.pairs + 1
    h = np.eye(6) * (s @ (curvature * s)) / np.sum((curvature * s) ** 2)
    for s in steps[-memory:]:
        v = np.eye(6) - np.outer(s, curvature * s) / (s @ (curvature * s))
        h = v @ h @ v.T + np.outer(s, s) / (s @ (curvature * s))
    close(method._direction(state, True), -h @ state.gradient, 1e-9)


@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_a_loss_that_was_rounded_down_does_not_hold_the_search(method):
    # The loss is 1 + 1e-20 (x - 3)², whose rounding happens to be lowest at the start.
    problem = Problem(lambda x: 1 + 2.0**-51 * x.any(), [0], derivative=lambda x: 2e-20 * (x - 3))
    result = minimize(problem, method(), tolerance=1e-28)
    close(result.x, [3], 1e-2)  # It stops after a few steps that leave the loss as it was.


@pytest.mark.parametrize("method", [*QUASI_NEWTON, RAlgorithm])
@pytest.mark.parametrize("rate", [1, 100])
def test_a_search_backs_off_from_trials_that_are_not_finite(method, rate):
    problem = Problem(
        lambda x: x[0] - np.log(x[0]), np.float32([5]), derivative=lambda x: 1 - np.sqrt(x) ** -2
    )
    close(minimize(problem, method(learning_rate=rate)).x, [1], 1e-3)
    assert rate == 1 or min(problem.seen) < 0


def test_a_wrong_gradient_fails_and_leaves_the_point_alone():
    start = np.float32([0.1, 0.7])
    result = minimize(Problem(lambda x: x @ x, start, derivative=lambda x: -2 * x))
    assert not result.success and "gradient may be wrong" in result.message
    assert result.x.tobytes() == start.tobytes()


def test_a_loss_without_a_minimum_is_no_success():
    assert not minimize(Problem(np.sum, np.float32([1])), max_iterations=20).success
