import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.core.op import declaration_of
from support import close, numpy, tensor


def affine(z, a, x):
    return a * z + x


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_each_entry_of_a_fixed_point_converges_at_its_own_scale(scale):
    x = tensor(scale * np.array([1e4, 0.01]))
    both = mg.value_and_grad(lambda a: mg.ops.fixed_point(ops.zeros(2), (a, x), fn=affine))
    z, slope = both(tensor([0.1, 0.99]))
    close(numpy(z) / scale / [1e4 / 0.9, 1], [1, 1], 3e-4)
    close(numpy(slope) / scale / [1e4 / 0.81, 100], [1, 1], 1e-3)


def test_an_entry_that_tends_to_zero_converges_in_good_time():
    calls = []

    def halve(z):
        calls.append(1)
        return z * tensor([0.5, 0.5]) + tensor([0, 1])

    close(mg.ops.fixed_point(ops.ones(2), fn=halve), [0, 2], 1e-5)
    assert len(calls) < 100
    close(mg.ops.fixed_point(ops.ones(1), fn=lambda z: 0.98 * z), [0], 1e-6)


def test_the_second_derivative_of_a_fixed_point():
    root = mg.ops.fixed_point.with_options(fn=lambda z, a: (z + a / z) / 2)
    close(mg.grad(mg.grad(lambda a: root(1.0, (a,))))(4.0), -1 / 32)


def test_repeated_gradients_of_a_fixed_point_leave_no_plans():
    plans, counts = declaration_of(mg.ops.fixed_point).plans, []
    for _ in range(3):
        mg.grad(lambda x: mg.ops.fixed_point(0.0, (0.0, x), fn=affine))(1.0)
        counts.append(len(plans))
    assert counts[-1] <= counts[0]


@pytest.mark.parametrize("features", [2, 11])
def test_soft_dtw_keeps_small_gaps_between_large_values(features):
    a = np.float32(np.linspace(0, 1e4, 30)[None, :, None] * np.ones(features))
    gaps = np.float64(b := a + np.float32(0.1)) - a
    value, slope = mg.value_and_grad(mg.ops.soft_dtw)(a, b)  # Only the diagonal path counts.
    close(value, [np.sum(gaps**2)], 1e-5)
    close(slope, -2 * gaps, 1e-5)


@pytest.mark.parametrize(
    ("use", "shape"),
    [
        (mg.ops.straight_through, (0, 2, 2)),
        (mg.ops.reverse_gradient, (0, 2, 2)),
        (mg.ops.clip_gradient.with_options(value=1), (0, 2, 2)),
        (mg.ops.clip_gradient.with_options(norm=1), (0, 2, 2)),
        (mg.ops.spike, (0, 2, 2)),
        (mg.ops.block_relu.with_options(block_size=2), (0, 2, 2)),
        (lambda x: mg.ops.learned_step_quantize(x, 0.5), (0, 2, 2)),
        (lambda x: mg.ops.soft_dtw(x, x), (0,)),
        (lambda x: mg.ops.fixed_point(x, (0.5, x), fn=affine), (0, 2, 2)),
        (
            lambda x: mg.ops.linear_cross_entropy(
                x, ops.ones((2, 3)), ops.zeros((0, 2), "int32"), chunk_size=2
            ),
            (0, 2),
        ),
    ],
)
def test_an_empty_batch(use, shape):
    y, slope = mg.value_and_grad(use)(ops.zeros((0, 2, 2)))
    assert (tuple(y.shape), tuple(slope.shape)) == (shape, (0, 2, 2))


def test_an_empty_batch_gives_a_learned_step_no_gradient():
    close(mg.grad(mg.ops.learned_step_quantize, 1)(ops.zeros((0, 2)), 0.5), 0)


@pytest.mark.parametrize("constraint", [None, mg.Bounds(lower=1e-4)])
def test_a_constraint_keeps_a_learned_step_positive(constraint):
    step = mg.Weight((), keras.initializers.Constant(0.002), constraint=constraint)
    model = keras.Sequential(
        [keras.Input((1,)), mg.OpLayer(mg.ops.learned_step_quantize, {"step": step})]
    )
    model.compile("adam", "mse")
    loss = model.fit(np.ones((1, 1)), -np.ones((1, 1)), epochs=6, verbose=0).history["loss"][-1]
    assert np.isfinite(loss) == (constraint is not None)


def test_a_change_that_travels_through_a_small_row_is_not_taken_for_rounding():
    a, x = np.zeros((21, 21)), np.r_[1e4, 1e-3, np.zeros(19)]
    a[0, 0], a[1:, 1:] = 0.1, 0.9 * np.roll(np.eye(20), 1, 0)
    z = mg.ops.fixed_point(
        ops.zeros(21), (tensor(a), tensor(x)), fn=lambda z, a, x: ops.sum(a * z, 1) + x
    )
    close(numpy(z) / np.linalg.solve(np.eye(21) - a, x), np.ones(21), 1e-4)


def test_a_good_input_is_not_printed_for_an_error_that_never_comes(monkeypatch):
    x = ops.ones((1, 2))
    monkeypatch.setattr(type(x), "__repr__", lambda *_, **__: pytest.fail("It was printed."))
    close(mg.ops.reverse_gradient(x), [[1, 1]])
