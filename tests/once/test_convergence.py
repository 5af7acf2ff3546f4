"""When a gradient method stops: a success means a minimum, at any scale of the loss."""

import keras
import numpy as np
import pytest
from multigrad.optimizers import BFGS, LBFGS, Ellipsoid, RAlgorithm, SSBroyden
from problems import CLASSICS, Problem, biggs, box, minimize, rosenbrock, sum_of_squares
from scipy import optimize
from support import close

QUASI_NEWTON = [LBFGS, BFGS, SSBroyden]


@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_the_message_says_why_a_run_stopped(method):
    def run(**limits):
        return minimize(Problem(rosenbrock, np.float32([-1.2, 1])), method(), **limits)

    short = run(max_iterations=5)
    assert (short.nit, short.success, short.status) == (5, False, 1)
    assert short.message == "Reached the iteration limit of 5."
    for tolerance in (None, 0):
        full = run(tolerance=tolerance)
        assert full.success and full.status == 0
        close(full.x, [1, 1], 1e-3)
    assert "floor" in full.message


def test_the_precision_floor_is_a_success():
    def fun(x):
        return 1 + (x[0] - 1e-4) ** 2

    close(minimize(Problem(fun, [0])).x, [1e-4], 1e-9)
    result = minimize(Problem(fun, np.float32([0])), tolerance=0)
    assert result.x.dtype == np.float32 and 0 <= result.x < 3e-4
    assert result.success and "precision floor" in result.message
    assert set(result.history) == {1}


@pytest.mark.parametrize("method", QUASI_NEWTON)
@pytest.mark.parametrize("seed", range(3))
def test_success_is_claimed_at_the_minimum_and_only_there(method, seed):
    a = np.float32(np.c_[np.ones(60), np.random.default_rng(seed).normal(size=(60, 3))])
    y = np.exp(a @ np.float32([1, 0.5, -1, 1]))
    for start in (3, 4, 5):
        problem = Problem(lambda v: np.sum((np.exp(a @ v) - y) ** 2), np.full(4, start, "float32"))
        result = minimize(problem, method())
        assert result.success and result.fun < 1e-4, (start, result)


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1, 1e6])
@pytest.mark.parametrize("make", [*QUASI_NEWTON, RAlgorithm, lambda: Ellipsoid(9)])
def test_the_scale_of_the_loss_does_not_matter(make, scale):
    weights = np.float32(scale * np.array([1, 3, 0.1]))
    result = minimize(Problem(lambda p: weights @ (p - 1) ** 2, np.zeros(3, "float32")), make())
    assert result.success
    close(result.x, np.ones(3), 1e-2 if "excess" in result.message else 1e-3)


def test_a_small_gradient_alone_is_no_success():
    def small(start):
        return Problem(lambda p: 1e-6 * np.sum((p - 1) ** 2), np.full(2, start, "float32"))

    assert not minimize(small(0), keras.optimizers.SGD(0.1), max_iterations=5).success
    assert minimize(small(1), keras.optimizers.SGD(0.1)).success
    given = minimize(small(0), tolerance=1e-5)
    assert given.success and given.nit == 0
    flat = minimize(Problem(lambda p: p[0] ** 2 + 1e-6 * (p[1] - 1) ** 2, np.float32([1, 0])))
    close(flat.x, [0, 1], 1e-2)


@pytest.mark.parametrize("method", [LBFGS, BFGS])
def test_one_steep_entry_does_not_make_a_floor_for_the_others(method):
    def fun(x):
        steep = (1e6 * x[0] - 1) ** 2
        return steep * steep + steep + np.exp(x[1]) - 3 * x[1] + (x[2] - x[1]) ** 2

    close(minimize(Problem(fun, np.float32([0, 3, 0])), method()).fun, 3 - 3 * np.log(3), 1e-2)


def test_a_kink_on_the_way_is_no_floor():
    def fun(p):
        return 10 * (p[0] - p[1]) * np.sign((p[0] - p[1]).real) + 0.1 * np.sum((p - 3) ** 2)

    result = minimize(Problem(fun, np.float32([0, 1])))
    assert result.fun < 1e-2 or not result.success


@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_a_saddle_that_a_symmetric_start_leads_to_is_no_minimum(method):
    result = minimize(Problem(sum_of_squares(biggs), [1, 2, 1, 1, 1, 1]), method())
    assert result.success and result.fun < 1e-12, result


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_start_on_a_saddle_is_left(dtype):
    def fun(x):
        return np.arange(1, 8) @ x[1:] ** 2 + (x[0] ** 2 - 1) ** 2 / 100

    result = minimize(Problem(fun, np.zeros(8, dtype)))
    assert result.success
    close(abs(result.x), np.eye(8)[0], 1e-3)


@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_a_plateau_is_no_minimum(method):
    result = minimize(Problem(sum_of_squares(box), [0, 1000, 2000]), method())
    assert result.success and result.fun < 1e-12, result


def meyer_problem(times, dtype="float64"):
    residuals, start, _ = CLASSICS["meyer"]
    return Problem(sum_of_squares(residuals), times * np.array(start, dtype))


@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_the_narrow_valley_of_meyer_s_problem_is_followed_to_its_end(method):
    result = minimize(meyer_problem(1), method(), max_iterations=3000)
    assert result.success, result.message
    close(result.fun, 87.9458, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("times", "dtype"), [(10, "float64"), (1, "float32")])
@pytest.mark.parametrize("method", QUASI_NEWTON)
def test_a_stall_in_a_valley_is_a_failure(method, times, dtype):
    result = minimize(meyer_problem(times, dtype), method(), max_iterations=3000)
    assert result.success == (result.fun < 88)
    assert result.success or result.message.startswith(("Stalled", "Reached the iteration limit"))


@pytest.mark.parametrize(
    "make",
    [LBFGS, RAlgorithm, lambda: RAlgorithm(memory=3), lambda: Ellipsoid(0.3)],
    ids=["LBFGS", "RAlgorithm", "a short memory", "too small a radius"],
)
def test_a_stall_on_kinks_is_a_failure(make):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(30, 8)), random.normal(size=30)
    lowest = -optimize.linprog(b, A_eq=a.T, b_eq=np.zeros(8), bounds=(-1, 1)).fun  # The dual.
    problem = Problem(
        lambda x: np.abs(a @ x - b).sum(), np.zeros(8), None, lambda x: np.sign(a @ x - b) @ a
    )
    result = minimize(problem, make())
    assert result.success or make is not RAlgorithm
    assert not result.success or result.fun == pytest.approx(lowest, rel=1e-6)


def test_a_keras_optimizer_that_diverges_fails_at_its_best_point():
    result = minimize(Problem(lambda x: x[0] ** 4, np.float32([2])), keras.optimizers.SGD(1.0))
    assert (result.status, result.x.tolist(), result.fun) == (2, [2], 16)
    assert "lower learning rate" in result.message
