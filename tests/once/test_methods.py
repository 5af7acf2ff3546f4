"""The algorithms are NumPy alone, so no engine matters to them."""

import multigrad as mg
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from multigrad.optimizers.methods.method import StateView
from multigrad.optimizers.methods.quasi_newton import LimitedMemory
from support import close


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


def test_one_ellipsoid_step():
    method, x = mg.optimizers.Ellipsoid(radius=3), np.array([3.0, 0])
    x, state = method.step(method.initial_state(x), x, np.array([4.0, 0]))
    close(x, [2, 0], 1e-12)
    close(state["B"], np.diag([3**-0.5, 1]), 1e-12)
    close(state["radius"], 2 * 3**0.5, 1e-12)
