"""Shor's ellipsoid method and r-algorithm, on convex losses with kinks."""

import multigrad as mg
import numpy as np
import pytest
from multigrad.optimizers import Ellipsoid, RAlgorithm
from problems import Problem, minimize
from scipy import optimize
from support import close


def test_one_ellipsoid_step_follows_its_equations():
    method, x = mg.optimizers.Ellipsoid(radius=3), np.array([3.0, 0])
    x, state = method.step(method.initial_state(x), x, np.array([4.0, 0]))
    close(x, [2, 0], 1e-12)
    close(state["B"], np.diag([3**-0.5, 1]), 1e-12)
    close(state["radius"], 2 * 3**0.5, 1e-12)


@pytest.mark.parametrize("method", [lambda **kw: Ellipsoid(5.0, **kw), RAlgorithm])
def test_a_linear_program_is_solved_with_a_dense_or_a_factored_matrix(method):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(12, 4)), random.normal(size=12)
    a, b = np.r_[a, -a], np.r_[b, -b]
    optimum = optimize.linprog(np.eye(5)[4], np.c_[a, -np.ones(24)], b, bounds=(None, None)).fun

    def worst_error():
        return Problem(
            lambda x: np.max(a @ x - b), np.zeros(4), derivative=lambda x: a[np.argmax(a @ x - b)]
        )

    result = minimize(worst_error(), method(), max_iterations=3000)
    assert result.success
    close(result.fun, optimum, 1e-7)
    dense, factored = (
        minimize(worst_error(), method(memory=k), max_iterations=8) for k in (None, 8)
    )
    close(factored.x, dense.x, 1e-9)


def kinked(center, start):
    center, slopes = np.float32(center), np.float32([1, 10, 3])
    return Problem(
        lambda x: np.abs(x - center) @ slopes,
        np.float32(start),
        derivative=lambda x: np.where(x < center, -slopes, slopes),
    )


@pytest.mark.parametrize("method", [lambda: Ellipsoid(9.0), RAlgorithm])
def test_a_run_past_convergence_ends_at_the_floor_in_float32(method):
    result = minimize(kinked([1, -2, 0.3], [0, 0, 0]), method(), tolerance=0, max_iterations=3000)
    assert result.success and "floor" in result.message
    close(result.x, [1, -2, 0.3], 1e-4)


@pytest.mark.parametrize("method", [lambda: Ellipsoid(10.0), RAlgorithm])
def test_a_second_run_starts_afresh_on_a_new_loss(method):
    optimizer, x = method(), [0, 0, 0]
    for center in ([1, -2, 0.3], [-1, 1, 2]):
        result = minimize(kinked(center, x), optimizer)
        assert result.fun < 1e-3
        x = result.x


def test_a_subclass_s_own_initial_state_is_used():
    class Flattened(Ellipsoid):
        def initial_state(self, x):
            return super().initial_state(x) | {"B": np.diag(np.float32([1, 0]))}

    bowl = Problem(lambda x: np.sum((x - 1) ** 2), np.float32([0, 0]))
    minimize(bowl, Flattened(3.0), max_iterations=2)
    close(bowl.seen[1], [1, 0])  # The first move is r/(n+1), along the one axis that B leaves.
