"""A GPU rounds the factors of float32 products to TF32 by default. Checks and drivers must not."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from support import BACKEND, close, python, tensor

RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.normal(size=shape).astype("float32") for shape in [(512, 64), (512, 64)])
SOLUTION = np.linalg.lstsq(np.float64(X), Y)[0]


def may_round():
    if BACKEND == "jax":
        import jax

        return jax.config.jax_default_matmul_precision is None
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.config.experimental.tensor_float_32_execution_enabled()
    if BACKEND == "mlx":  # On a CPU, and on Metal, it has no such setting.
        return False
    import torch

    return torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.fixture(autouse=True)
def full_precision():
    """Replaces the suite's own, to leave the engine's default."""
    assert may_round() == (BACKEND != "mlx")
    yield
    assert may_round() == (BACKEND != "mlx")


@pytest.mark.slow
def test_minimize_runs_at_full_precision():
    x = tensor(X)

    def fun(w):
        assert not may_round()
        return ops.sum(ops.square(x @ w - x @ tensor(SOLUTION)))

    close(mg.minimize(fun, ops.zeros((64, 64)), tolerance=0).x, SOLUTION, 2e-6)


def test_fit_full_batch_runs_at_full_precision():
    seen = []

    def loss(y, predicted):
        seen.append(may_round())
        return ops.square(y - predicted)

    convolution = keras.layers.Conv1D(64, 1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((32, 64)), convolution])
    model.compile(mg.optimizers.LBFGS(), loss)
    x, y = (each.reshape(16, 32, 64) for each in (X, X @ SOLUTION))
    mg.fit_full_batch(model, x, y, tolerance=0, verbose=0)
    assert not any(seen[1:])  # The first call only builds the loss.
    close(model.weights[0], SOLUTION[None], 2e-6)


@pytest.mark.parametrize("check", [mg.gradcheck, mg.testing.check_op])
def test_checks_pass_a_right_op_that_has_only_float32(check):
    @mg.op(name="tests.project")
    def project(x):
        assert not may_round()
        return ops.tanh(ops.cast(x, "float32") @ tensor(Y[:64] / 8))

    @project.backward
    def _(dy, output):
        return dy * (1 - output * output) @ tensor(Y[:64].T / 8)

    check(project, X[:64])


def fused_attention_is_on():
    return BACKEND != "torch" or sys.modules["torch"].backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(
    "run",
    [
        lambda f: mg.minimize(f, 1.0, max_iterations=0, run_eagerly=True),
        lambda f: mg.jvp(f, (1.0,), (1.0,)),
    ],
    ids=["precision", "attention"],
)
def test_overlapping_threads_leave_the_settings_as_they_were(run):
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))
    seen = []

    def first(x):
        first_is_in.set()
        assert second_is_in.wait(60)
        return x * x

    def second(x):
        seen.append((may_round(), fused_attention_is_on()))
        second_is_in.set()
        assert first_is_out.wait(60)
        seen.append((may_round(), fused_attention_is_on()))
        return x * x

    with ThreadPoolExecutor(2) as pool:
        earlier = pool.submit(run, first)
        assert first_is_in.wait(60)
        later = pool.submit(run, second)
        earlier.result()
        first_is_out.set()
        later.result()
    assert seen[0] == seen[1] and fused_attention_is_on()  # The fixture checks the precision.


LATER_CHOICE = """
import multigrad as mg, keras, torch
torch.backends.fp32_precision = "ieee"
without_us = torch.backends.cudnn.conv.fp32_precision  # torch 2.11 ignores the choice here.
torch.backends.fp32_precision = "none"
mg.minimize(keras.ops.square, 1.0)
torch.backends.fp32_precision = "ieee"
assert torch.backends.cudnn.conv.fp32_precision == without_us
"""


@pytest.mark.slow
def test_a_later_choice_of_precision_is_followed():
    mg.minimize(ops.square, 1.0)
    assert may_round() == (BACKEND != "mlx")
    if BACKEND == "torch":  # In a new process: after any `torch.export`, torch ignores that choice.
        python("-c", LATER_CHOICE)
