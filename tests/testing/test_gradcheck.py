import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_ops import declare, dense, tripled_slope
from support import BACKEND, numpy, tensor
from sweeps import sweep_on


def sine(error, dtype=None):
    def cast(x):
        return ops.cast(x, dtype) if dtype else x

    return declare(lambda x: ops.sin(cast(x)), lambda dy, x: dy * ops.cos(cast(x)) * cast(error))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("size", [5, 400])
@sweep_on("jax", "5-float32", "400-None")
def test_gradcheck_passes_a_right_rule_and_catches_one_percent(size, dtype):
    x = np.random.default_rng(0).uniform(-3, 3, size).astype("float32")
    mg.gradcheck(sine(1.0, dtype), x, order=2)
    with pytest.raises(AssertionError, match=r"wrong for 'x'\. At the worst entry, \[\d+\]"):
        mg.gradcheck(sine(1.01, dtype), x)


def test_gradcheck_finds_the_one_wrong_entry_of_a_large_input(has_float64):
    error = np.ones((20, 30))
    error[7, 11] = 1.01
    wrong = declare(lambda x: x * x, lambda dy, x: 2 * dy * x * tensor(error, ops.dtype(x)))
    with pytest.raises(AssertionError, match=r"\[7, 11\]"):
        mg.gradcheck(wrong, np.ones((20, 30)))


def test_gradcheck_reports_both_values_and_the_order():
    with pytest.raises(AssertionError, match="backward gives 3 and finite differences give 1 "):
        mg.gradcheck(tripled_slope, 2.0)
    flat = declare(lambda x: x * x, lambda dy, x: 2 * dy * ops.stop_gradient(x))
    mg.gradcheck(flat, 2.0)
    with pytest.raises(AssertionError, match="order 2"):
        mg.gradcheck(flat, 2.0, order=2)
    with pytest.raises(AssertionError, match="gives nan"):
        mg.gradcheck(sine(np.nan), 2.0)


@pytest.mark.slow
@sweep_on("jax")
def test_gradcheck_on_models_kinks_and_small_scales():
    random = np.random.default_rng(1)
    x, w, b = (random.normal(size=shape).astype("float32") for shape in [(4, 3), (3, 2), (2,)])
    mg.gradcheck(dense.with_options(activation="relu"), x, w, b)
    mg.gradcheck(keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh")]), x)
    mg.gradcheck(ops.log, np.array([1e-3, 1e3]))
    assert numpy(ops.ones(1)).dtype == np.float32


def test_gradcheck_does_not_pass_what_it_cannot_resolve():
    drowned = declare(lambda x: ops.cast(x, "float32") + 3e4, lambda dy: 1.01 * dy)
    with pytest.raises(AssertionError):
        mg.gradcheck(drowned, 0.3)


def test_gradcheck_catches_a_rule_that_mishandles_dy():
    for backward in (lambda dy, x: 2 * x, lambda dy, x: 2 * x * ops.abs(dy)):
        with pytest.raises(AssertionError, match="is wrong"):
            mg.gradcheck(declare(lambda x: ops.sum(x * x), backward), np.ones(3))


@pytest.mark.slow
@sweep_on("jax")
def test_gradcheck_near_edges_and_in_saturation(has_float64):
    mg.gradcheck(ops.log, np.array([1e-6]))
    mg.gradcheck(ops.softmax, np.array([1.0, 2, 30]))
    with pytest.raises(AssertionError, match="not finite"):
        mg.gradcheck(ops.sqrt, np.array([0.0]))


def test_gradcheck_does_not_call_a_solver_s_residue_wrong(has_float64):
    solve = declare(
        lambda x, start: x * x + 5e-8 * ops.sin(start), lambda dy, x: (2 * dy * x, -3e-14 * dy)
    )
    with pytest.raises(AssertionError, match=r"can't be checked for 'start'.*`atol=\de-07`"):
        mg.gradcheck(solve, 1.0, 0.1)
    mg.gradcheck(solve, 1.0, 0.1, atol=1e-6)


@pytest.mark.slow
def test_gradcheck_sees_float32_inside_float64():
    def attention(q):
        if BACKEND == "jax":
            import jax

            return jax.nn.dot_product_attention(q, q, q)
        return q * ops.cast(ops.softmax(ops.cast(q, "float32")), q.dtype)

    q = np.random.default_rng(0).normal(size=(1, 2, 1, 2))
    mg.gradcheck(attention, q)
    wrong = declare(attention, lambda dy, q: 1.02 * mg.vjp(attention, q)[1](dy)[0])
    with pytest.raises(AssertionError, match="is wrong"):
        mg.gradcheck(wrong, q)
