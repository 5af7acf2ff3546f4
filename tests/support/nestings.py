"""Nested derivatives of a scalar function of t, each held to finite differences of the one before."""

import multigrad as mg
import keras
import numpy as np
from keras import ops
from support import BACKEND, close, numpy, on_gpu, tensor


def with_derivatives(f, nesting):
    """The function of t that gives `f` and each of the nested derivatives, in one vector.

    `nesting` names "grad", "jvp" or "mapped grad" from the outermost inwards, joined by " of ".
    """

    def derivatives(t, transforms):
        if not transforms:
            return [f(t)]

        def lower(t):
            found = derivatives(t, transforms[1:])
            return found[-1], found

        if transforms[0] == "jvp":
            _, slope, found = mg.jvp(lower, (t,), (ops.ones_like(t),), has_aux=True)
        elif transforms[0] == "grad":
            slope, found = mg.grad(lower, has_aux=True)(t)
        else:
            slopes, stacks = mg.vmap(mg.grad(lower, has_aux=True))(ops.stack([t, t]))
            slope, found = slopes[0], [each[0] for each in stacks]
        return [*found, slope]

    return lambda t: ops.stack(derivatives(t, nesting.split(" of ")))


def assert_slopes(derivatives, dtype="float64"):
    """Checks a function from `with_derivatives` around t = 0."""
    step, tolerance = (1e-6, 1e-6) if dtype == "float64" else (1e-3, 1e-2)
    below, above = (numpy(derivatives(tensor(t, dtype))) for t in (-step, step))
    slopes = (above - below)[:-1] / (2 * step)
    assert np.abs(slopes).min() > 1e-3
    np.testing.assert_allclose((above + below)[1:] / 2, slopes, rtol=tolerance)


def assert_nested_slopes(make, nestings, is_weight_norm=False):
    """Checks each nesting of the function that `make` returns, in float64.

    On a GPU, torch's `weight_norm` takes its root in float32, so differences of it are noise. There
    the derivatives are held to the CPU's, and those to differences.
    """
    is_rough, f = is_weight_norm and BACKEND == "torch" and on_gpu(), make()
    for nesting in nestings:
        if not is_rough:
            assert_slopes(with_derivatives(f, nesting))
            continue
        with keras.device("cpu"):
            assert_slopes(on_cpu := with_derivatives(make(), nesting))
            wanted = numpy(on_cpu(tensor(0, "float64")))
        close(with_derivatives(f, nesting)(tensor(0, "float64")), wanted, 1e-5)
