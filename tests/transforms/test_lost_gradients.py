"""Ways in which a function can lose a gradient. Each gives the right value, a warning or an error."""

import contextlib
import math

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_ops import declare
from support import BACKEND, close, no_warning, numpy, sgd_step, tensor

X = np.float32([[1], [3]])


def line(w=2.0):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(w))
    return keras.Sequential([keras.Input((1,)), dense])


@pytest.mark.parametrize(
    "outside",
    [
        np.exp,
        math.exp,
        # Eager TensorFlow hides `np.asarray`, from its own tape too.
        np.mean if BACKEND == "tensorflow" else np.asarray,
        np.linalg.norm,
        lambda x: ops.convert_to_numpy(x),
        lambda x: line().predict(ops.reshape(x, (1, 1)), verbose=0),
    ],
)
def test_a_value_that_leaves_the_engine_is_pointed_out(outside):
    with (
        pytest.warns(UserWarning, match=r"leaves the engine.*host_op"),
        contextlib.suppress(Exception),
    ):
        mg.grad(lambda x: x * tensor(outside(x + 0)))(tensor(1))


def test_other_uses_of_values_are_not():
    model = line()

    def f(x):
        constants = float(ops.stop_gradient(x)), float(model.weights[0].numpy()[0, 0]), np.exp(0.0)
        return np.float32(math.prod(constants)) * x * (1 + len(np.shape(x))) if x > 0 else x

    with no_warning():
        close(mg.grad(f)(tensor(3)), 6)


def test_a_weight_reached_by_closure_is_pointed_out(run):
    model = line()
    with pytest.warns(UserWarning, match=r"reads the variable '.*kernel' itself.*wrt="):
        run(lambda x: mg.grad(lambda w: ops.mean(model(x)))(model.trainable_weights))(tensor(X))
    with pytest.warns(UserWarning, match="itself"):
        mg.grad(lambda w, x: ops.mean(model(x)), (0, 1))(model.trainable_weights, X)
    with no_warning():
        slope = mg.grad(lambda w: ops.mean(model.stateless_call(w, [], X)[0]))
        close(slope(model.trainable_weights)[0], [[2]])


def test_no_gradient_flows_through_assign():
    model, state = line(), keras.Variable(0.0, trainable=False)
    with pytest.raises(ValueError, match=r"no gradient flows through `assign`.*wrt="):
        mg.grad(lambda w: (model.weights[0].assign(w), model(X))[1])(ops.ones((1, 1)))
    close(mg.grad(lambda x: (state.assign(x), x * state)[1])(3.0), 3)
    close(
        mg.grad(lambda x: (model.weights[0].assign(ops.full((1, 1), 5.0)), model(x))[1])(X),
        [[5], [5]],
    )


def test_a_layer_may_be_built_inside_a_transform():
    dense = keras.layers.Dense(1)
    close(mg.grad(dense)(X[:1]), numpy(dense.kernel))


def test_the_second_derivative_of_a_resize(run):
    def f(a):
        return ops.sum(ops.image.resize(a * ops.ones((1, 2, 2, 1)), (4, 4)) ** 2)

    close(run(mg.grad(mg.grad(f)))(tensor(1.5)), 32)


def test_remat_keeps_closures_and_second_derivatives(run):
    close(run(mg.grad(lambda a: keras.remat(lambda x: a * x)(tensor(3))))(tensor(2)), 3)
    twice = keras.remat(lambda x: ops.sin(ops.sin(x)))
    s, c = math.sin(0.7), math.cos(0.7)
    close(mg.grad(mg.grad(twice))(0.7), -math.sin(s) * c * c - math.cos(s) * s)


def test_a_saved_pullback(run):
    def forward(x):
        y, pull = mg.vjp(lambda x: x * x * x, x)
        return mg.save(y, pull=pull)

    cube = declare(forward, lambda dy, pull: pull(dy)[0])
    model = keras.Sequential([line(), mg.OpLayer(cube)])
    close(sgd_step(model, [[1]])[0], [[12]])
    close(run(mg.grad(mg.grad(cube)))(tensor(3)), 18)


def test_float64_without_the_x64_mode_is_kept_or_refused():
    keras.config.set_floatx("float64")
    try:
        for use in (
            mg.grad(ops.square),
            declare(lambda x: x),
            lambda x: mg.minimize(ops.square, x).x,
        ):
            if BACKEND == "tensorflow":
                with no_warning():
                    assert ops.dtype(use(np.array(0.1))) == "float64"
            else:
                with pytest.raises(ValueError, match="use_float64"):
                    use(np.array(0.1))
    finally:
        keras.config.set_floatx("float32")


def test_an_argument_keeps_its_mask():
    x = keras.layers.Masking()(tensor([[[2], [4], [0]]]))
    masked = keras.layers.Lambda(lambda x, mask=None: ops.where(mask[..., None], x / 2, 0.0))
    close(mg.grad(masked)(x), [[[0.5], [0.5], [0]]])
