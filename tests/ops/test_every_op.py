"""What holds for each of the ready-made ops."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from support import close, sgd_step
from sweeps import sweep_on

X = np.float32([[-1.6, -0.3, 0.4, 1.2], [2.7, -0.8, -0.1, -2.2]])


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@keras.saving.register_keras_serializable("tests")
def affine(z, w, b):
    return ops.matmul(z, w) + b


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "args"),
    [
        ("soft_dtw", {}, (random(1, 2, 1), random(1, 2, 1, seed=1))),
        ("linear_cross_entropy", {"chunk_size": 2}, (random(1, 1), random(1, 3), np.int32([2]))),
        (
            "fixed_point",
            {"fn": affine, "tolerance": 1e-7},
            (X[:1, :1], (X[:1, :1] / 200, X[1:, :1])),
        ),
    ],
)
@sweep_on("jax")
@sweep_on("tensorflow", "fixed_point-*", "soft_dtw-*")
def test_the_three_large_ops_pass_check_op(name, options, args):
    op = getattr(mg.ops, name).with_options(**options)
    is_refused = name == "linear_cross_entropy"
    mg.testing.check_op(op, *args, order=1 if is_refused else 2)
    if is_refused:
        with pytest.raises(NotImplementedError, match=f"{name}' has no second derivative"):
            mg.grad(mg.grad(op))(*args)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@sweep_on("tensorflow", "float32")
def test_the_three_large_ops_train_in_fit(policy):
    class All(keras.Layer):
        def build(self, _):
            self.w = self.add_weight((1, 1), keras.initializers.Constant(0.5))

        def call(self, x):
            z = mg.ops.fixed_point(ops.zeros_like(x), (self.w, x), fn=affine)  # 2x, of slope 4x.
            kernel = ops.convert_to_tensor([[1.0, 0, 0]], x.dtype)
            labels = ops.zeros_like(x[:, 0], "int32")
            entropy = mg.ops.linear_cross_entropy(z, kernel, labels, chunk_size=2)
            return entropy + mg.ops.soft_dtw(z[:, None], ops.zeros_like(z)[:, None])

    keras.config.set_dtype_policy(policy)
    x = np.array([0.5, 1.0])
    slope = 4 * x * (4 * x - 2 / (np.exp(2 * x) + 2))
    model = keras.Sequential([keras.Input((1,)), All()])
    close(sgd_step(model, x[:, None])[0], [[slope.sum()]], 1e-5 if policy == "float32" else 2**-7)


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("straight_through", [X], {"fn": "ceil"}, "`fn`"),
        ("straight_through", [X], {"fn": ops.sum}, "keep the shape"),
        ("straight_through", [[1.0, 2.0]], {}, "one float tensor"),
        ("reverse_gradient", [X, X], {}, "scalar `scale`"),
        ("clip_gradient", [X], {}, "exactly one"),
        ("clip_gradient", [X], {"norm": 0}, "`norm`"),
        ("spike", [X], {"surrogate": "box"}, "`surrogate`"),
        ("learned_step_quantize", [X, 1.0], {"bits": 1}, "`bits` from 2"),
        ("learned_step_quantize", [X[0], X], {}, "to broadcast"),
        ("block_relu", [X], {"block_size": 3}, "divide the last axis"),
        ("soft_dtw", [X, X], {}, r"\(batch, n, features\)"),
        ("soft_dtw", [X[None], X[None]], {"gamma": 0}, "`gamma`"),
        ("linear_cross_entropy", [X, X, np.int32([0, 1])], {}, "needs the shapes"),
        ("linear_cross_entropy", [X, X, np.int32([0])], {"ignore_class": (0, 1)}, "`ignore_class`"),
        ("fixed_point", [X, X], {"fn": ops.add}, "tuple as `params`"),
        ("fixed_point", [X], {"fn": ops.sum}, "keep the shape"),
    ],
)
def test_mistakes_are_named(name, args, options, message):
    with pytest.raises(ValueError, match=f"'multigrad.{name}'.*{message}"):
        getattr(mg.ops, name)(*args, **options)


def scaled(z, a, x):
    return a * z + x


@pytest.mark.slow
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
        (lambda x: mg.ops.fixed_point(x, (0.5, x), fn=scaled), (0, 2, 2)),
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
