"""Finite differences where the usual step is far larger than the entry."""

import multigrad as mg
import numpy as np
import pytest
from sample_host_ops import counted, host
from support import close, numpy, tensor

# Each has a function, its slope, and points.
STEEP = {
    "a rate": (lambda x: np.exp(-4000 * x), lambda x: -4000 * np.exp(-4000 * x), [0, 1e-6, 1e-3]),
    "a logarithm": (np.log, np.reciprocal, [1e-19, 1e-4, 3]),
    "saturation": (lambda x: x / (x + 1e-6), lambda x: 1e-6 / (x + 1e-6) ** 2, [0, 2e-6]),
    "beside a kink": (np.abs, np.sign, [-1e-4, 1e-5]),
    "cancellation": (lambda x: (1 + x) - 1, np.ones_like, [0, 1e-9, 1e-6]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", ["central", "forward"])
@pytest.mark.parametrize("name", STEEP)
def test_the_step_shrinks_until_the_slope_settles(name, method):
    function, slope, points = STEEP[name]
    op = host("()->()", lambda x: function(x), gradient=mg.FiniteDifference(method))
    x = tensor(points)
    for found in (mg.grad(op)(x), mg.jvp(op, (x,), (0 * x + 1,))[1]):
        np.testing.assert_allclose(numpy(found), slope(np.float64(points)), rtol=0.03)


def test_a_tangent_may_move_small_and_large_entries():
    op = host(
        "(2)->()",
        lambda x: np.exp(-4000.0 * float(x[0])) + (x[1] - 100),
        gradient=mg.FiniteDifference(),
    )
    _, slope = mg.jvp(op, (tensor([1e-4, 100]),), (tensor([1e-3, 1e-2]),))
    close(slope, 0.01 - 4 * np.exp(-0.4), 1e-3)


@pytest.mark.parametrize(("settings", "rate"), [({}, 1), ({"step": 0.01}, 4000)])
def test_a_gentle_function_or_a_fixed_step_costs_no_more_calls(settings, rate):
    calls = []
    op = host(
        "(n)->()",
        counted(lambda x: np.exp(rate * x).sum(), calls),
        gradient=mg.FiniteDifference(**settings),
    )
    mg.grad(op)(tensor([0, 1e-5, 1e-3]))
    assert len(calls) == 1 + 2 * 3
