import multigrad as mg
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from support import close
from sweeps import sweep_on


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def all_paths(n, m):
    if (n, m) == (1, 1):
        return [[(0, 0)]]
    before = [(i, j) for i, j in [(n - 1, m), (n, m - 1), (n - 1, m - 1)] if i and j]
    return [[*path, (n - 1, m - 1)] for i, j in before for path in all_paths(i, j)]


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(1, 4), st.integers(1, 5), st.sampled_from([1e-4, 0.1, 3.0]))
@sweep_on("jax")
def test_soft_dtw_is_the_soft_minimum_over_all_alignments(n, m, gamma):
    a, b = random(2, n, 3) + 100, random(2, m, 3, seed=1) + 100
    gaps = np.float64(a)[:, :, None] - b[:, None]
    paths = np.zeros((len(every := all_paths(n, m)), n, m))
    for matrix, path in zip(paths, every, strict=True):
        matrix[tuple(zip(*path, strict=True))] = 1
    scores = -np.einsum("pij,bijf->bp", paths, gaps**2) / gamma
    pulls = 2 * np.einsum("b,bp,pij,bijf->bijf", [1, -2], special.softmax(scores, 1), paths, gaps)
    y, pull = mg.vjp(mg.ops.soft_dtw.with_options(gamma=gamma), a, b)
    close(y, -gamma * special.logsumexp(scores, 1), 1e-5)
    da, db = pull(np.float32([1, -2]))
    close(da, pulls.sum(2), 1e-4)
    close(db, -pulls.sum(1), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("features", [2, 11])
@sweep_on("jax", "2")
def test_soft_dtw_keeps_small_gaps_between_large_values(features):
    a = np.float32(np.linspace(0, 1e4, 30)[None, :, None] * np.ones(features))
    gaps = np.float64(b := a + np.float32(0.1)) - a
    value, slope = mg.value_and_grad(mg.ops.soft_dtw)(a, b)  # Only the diagonal path counts.
    close(value, [np.sum(gaps**2)], 1e-5)
    close(slope, -2 * gaps, 1e-5)
