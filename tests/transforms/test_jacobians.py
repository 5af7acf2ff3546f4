import mmap
import sys
import threading
from pathlib import Path

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.transforms import jacobians
from sample_ops import declare, softplus, tripled_slope, with_custom_gradient
from support import close, numpy, sgd_step, tensor
from sweeps import sweep_on

MODES = ["reverse", "forward", "auto"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@sweep_on("jax", "eager-forward", "eager-auto")
def test_each_mode_gives_the_same_nest(run, mode):
    def f(p, s):
        return {"outer": tripled_slope(p["a"])[:, None] * p["b"] * s, "s": s * s}

    a, b = np.float32([1, 2]), np.float32([3, 4, 5])
    found = run(mg.jacobian(f, (0, 1), mode=mode))({"a": tensor(a), "b": tensor(b)}, tensor(2))
    close(found["outer"][0]["a"], 6 * np.einsum("ik,j->ijk", np.eye(2), b))
    close(found["outer"][0]["b"], 2 * np.einsum("i,jk->ijk", a, np.eye(3)))
    close(found["outer"][1], np.outer(a, b))
    close(found["s"][0]["b"], np.zeros(3))
    close(found["s"][1], 4)
    assert tuple(mg.jacobian(lambda x: ops.add(ops.sum(x), b), mode=mode)(a[:0]).shape) == (3, 0)


@pytest.mark.parametrize("mode", MODES)
def test_a_jacobian_by_weights(run, mode):
    layer, x = keras.layers.Dense(1), np.arange(8, dtype="float32").reshape(4, 2)
    layer.build((None, 2))
    by_weights = mg.jacobian(lambda x: tripled_slope(layer(x)), wrt=layer, mode=mode)
    kernel, bias = run(by_weights, layer.weights)(tensor(x))
    close(kernel, 3 * x.reshape(4, 1, 2, 1))
    close(bias, np.full((4, 1, 1), 3))


def test_auto_gives_what_reverse_mode_does(run):
    def entry(f):
        return run(mg.jacobian(lambda x: ops.tile(f(x), 2), mode="auto"))(tensor([7, 8]))[0, 0]

    def with_rule(backward, rule):
        op = declare(lambda x: x * 1, backward)
        op.jvp(rule)
        return op

    def signs_beyond_6(dy, x):
        return ops.where(x > 6, ops.sign(dy), dy)

    close(entry(lambda x: mg.ops.clip_gradient(x, value=0.5)), 0.5)
    close(entry(declare(lambda x: x * 1, signs_beyond_6)), 1)
    close(entry(with_custom_gradient(signs_beyond_6)), 1)
    close(entry(with_rule(lambda dy: 3 * dy, lambda dx: 5 * dx)), 3)
    guarded = with_rule(lambda dy: ops.clip(dy, -1, 1), lambda dx: dx)
    close(entry(lambda x: 5 * guarded(x)), 1)
    clipping = with_rule(lambda dy: dy, lambda dx: ops.clip(dx, -1, 1))
    close(entry(lambda x: clipping(5 * x)), 5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_large_identity_is_taken_in_parts(run, mode):
    x = np.linspace(0, 1, 2100, dtype="float32")
    jacobian = mg.jacobian(lambda x: ops.flip(tripled_slope(x), 0) * x, mode=mode)
    close(run(jacobian)(tensor(x)), np.diag(x[::-1]) + 3 * np.diag(x)[:, ::-1])


def test_150_000_outputs_need_no_identity_matrix():
    """Their identity matrix would take 90 GB."""
    t = np.linspace(0, 1, 150_000, dtype="float32")[:, None]
    jacobian = mg.jacobian(lambda p: ops.sum(ops.sin(ops.multiply(t, p)), 1), mode="auto")
    found = numpy(jacobian(ops.arange(6.0)))
    np.testing.assert_allclose(found, t * np.cos(t * np.arange(6)), atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_a_matrix_past_the_limit_is_refused_before_it_is_made(run, mode):
    x = ops.ones(200_000)
    for matrix in (mg.jacobian(ops.sin, mode=mode), mg.hessian(lambda x: ops.sum(x**3))):
        with pytest.raises(ValueError, match=r"200,000 by 200,000 entries.*4,294,967,296.*`jvp`"):
            run(matrix)(x)


def with_growth(function):
    """Returns the result, and the most megabytes that the process gained meanwhile."""

    def held():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6

    samples, done = [held()], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(held())

    threading.Thread(target=sample).start()
    try:
        return function(), max(samples) - samples[0]
    finally:
        done.set()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the memory as Linux gives it.")
def test_a_hessian_over_many_rows_takes_the_memory_of_a_few_gradients():
    """With all 256 passes at once, each value of the backward would take 200 MB."""
    rows = np.random.default_rng(0).normal(size=(6000, 8)).astype("float32") / 100
    kernel = np.linspace(-9, 9, 256, dtype="float32").reshape(8, 32)
    hessian = mg.hessian(lambda kernel: ops.sum(ops.sin(ops.matmul(rows, kernel))))
    found, megabytes = with_growth(lambda: numpy(hessian(kernel)))
    assert megabytes < 150
    blocks = -np.einsum("ni,nk,nj->ijk", rows, rows, np.sin(rows @ kernel))
    close(found, np.einsum("ijk,jl->ijkl", blocks, np.eye(32)), 1e-5)


@pytest.mark.slow
def test_groups_of_passes_can_be_differentiated_and_mapped(monkeypatch):
    monkeypatch.setattr(jacobians, "_GROUP_ENTRIES", 1)
    x, hessian = np.linspace(1, 2, 9, dtype="float32"), mg.hessian(lambda x: ops.sum(x**4))
    close(mg.grad(hessian)(x), 24 * x, 1e-5)
    close(mg.vmap(hessian)(np.stack([x, 2 * x])), [np.diag(12 * x * x), np.diag(48 * x * x)], 1e-5)


def test_hessians(run):
    def f(x, y):
        return ops.sum(softplus(x)) * y * y

    x = np.float32([0, 1])
    s = 1 / (1 + np.exp(-x))
    (xx, xy), (yx, yy) = run(mg.hessian(f, (0, 1)))(tensor(x), tensor(3))
    close(xx, 9 * np.diag(s * (1 - s)), 1e-5)
    close(ops.stack([xy, yx]), [6 * s] * 2, 1e-5)
    close(yy, 2 * np.log1p(np.exp(x)).sum(), 1e-5)
    weight = keras.Variable([1.0, 2.0])
    by_weight = mg.hessian(lambda c: c * weight[0] ** 2 * weight[1], wrt={"w": weight})
    close(run(by_weight, [weight])(tensor(1))["w"]["w"], [[4, 2], [2, 0]])


class Curvature(keras.Layer):
    def __init__(self, mode):
        super().__init__()
        self.mode, self.w = mode, self.add_weight((), keras.initializers.Constant(2.0))

    def call(self, x):
        return mg.jacobian(lambda s: tripled_slope(s * s * x), mode=self.mode)(self.w)


@pytest.mark.parametrize("mode", MODES)
def test_in_a_layer_with_an_open_batch(mode):
    model, x = keras.Sequential([keras.Input((1,)), Curvature(mode)]), np.float32([[1], [2], [4]])
    close(model.predict(x, batch_size=2, verbose=0), 12 * x)
    close(sgd_step(model, x)[0], 42)


def test_forward_mode_costs_one_set_of_differences():
    calls = []

    @mg.host_op("(3)->(50)", gradient=mg.FiniteDifference())
    def curve(p):
        calls.append(1)
        return np.polyval(p, np.linspace(0, 1, 50))

    found = numpy(mg.jacobian(curve, mode="auto")(ops.ones(3)))
    close(found, np.vander(np.linspace(0, 1, 50), 3), 1e-4)
    assert len(calls) == 1 + 2 * 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.jacobian(ops.sin, mode="fwd"), "`mode` must be"),
        (lambda: mg.hessian(ops.sin)(ops.ones(2)), "needs a scalar"),
        (lambda: mg.jacobian(ops.abs)(1j), "take real values.*input is complex64"),
        (lambda: mg.jacobian(lambda x: ops.multiply(x, 1j))(1.0), "output is complex"),
        (lambda: mg.hessian(ops.abs)(1j), "take real values"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
