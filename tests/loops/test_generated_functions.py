"""Compiled, a drawn function gives the values and variables that it gives in plain Python."""

import multigrad as mg
import numpy as np
import pytest
from generated_functions import OURS, PYTHON, ROWS, WIDTH, Drawn
from support import BACKEND, numpy, tensor
from sweeps import sweep_on

QUICK = (0, 1, 2, 3, 4, 5)
SEEDS = [
    pytest.param(seed, marks=() if seed in QUICK else pytest.mark.sweep) for seed in range(100)
]


def outcome(drawn, function):
    inputs = np.random.default_rng(0).normal(size=(2, ROWS, WIDTH))
    return [numpy(function(tensor(x))) for x in inputs] + drawn.values()


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@sweep_on("jax", "0", "4")
@sweep_on("tensorflow", "2", "3")
def test_a_compiled_function_does_what_plain_python_does(seed):
    is_optimized, is_compiled = seed % 2 == 1, seed % 10 != 4
    # On TensorFlow, XLA can't call the host, and draws other numbers for Keras.
    without = ("host", "keras_dropout") if is_optimized and BACKEND == "tensorflow" else ()
    without += (
        () if is_compiled else ("branch", "update")
    )  # In plain code on JAX, a branch can't assign.
    plain, ours = (Drawn(seed, spelling, without) for spelling in (PYTHON, OURS))
    function = mg.jit(ours.function, jit_compile=is_optimized) if is_compiled else ours.function
    found = outcome(ours, function)
    for x, wanted in zip(found, outcome(plain, plain.function), strict=True):
        np.testing.assert_allclose(
            x, wanted, 2e-4, 2e-4, equal_nan=False, err_msg=" ".join(ours.names)
        )
