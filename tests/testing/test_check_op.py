import itertools

import multigrad as mg
import numpy as np
import pytest
from keras import ops
from multigrad.base.keras_internals import is_building
from sample_host_ops import host
from sample_ops import declare, dense, rounded, softplus
from support import BACKEND

X = np.float32([[0.3, -1.2], [2.1, 0.7]])


@pytest.mark.slow
def test_check_op_passes_right_ops():
    mg.testing.check_op(softplus, X, order=2)
    mg.testing.check_op(dense.with_options(activation="tanh"), X, X / 2, X[0])
    mg.testing.check_op(rounded, X, order=0)
    mg.testing.check_op(host("(n)->()", lambda x: x @ x, lambda dy, x: 2 * dy * x), X)


def drifting():
    counter = itertools.count()
    return declare(lambda x: x + next(counter), lambda dy: dy)


def differs_when_traced(x):
    try:
        return x + 0 * ops.convert_to_numpy(x)[0, 0]
    except Exception:
        return x + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "check"),
    [
        (drifting, "purity"),
        (lambda: rounded, "gradients"),
        (lambda: declare(differs_when_traced, lambda dy: dy), "compiling"),
        (
            lambda: declare(lambda x: x[:1] if is_building() else x, lambda dy: dy),
            "symbolic shapes",
        ),
        (lambda: declare(lambda x: x, lambda dy: dy, name=None), "saving"),
        (lambda: declare(lambda x: x * 1e5 / 1e5, lambda dy: dy), "mixed precision"),
    ],
)
def test_check_op_names_a_planted_fault(make, check):
    if (BACKEND, check) == ("torch", "compiling"):
        pytest.importorskip("torch", "2.13")  # Before that, an op is never traced.
    with pytest.raises(AssertionError, match=f"fails the check of {check}"):
        mg.testing.check_op(make(), X)
