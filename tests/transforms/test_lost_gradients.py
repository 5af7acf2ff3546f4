"""Ways in which a function can lose a gradient. Each gives the right value or an error."""

import math
import operator
import re
import sys

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from own_steps import stepping
from sample_ops import declare
from support import BACKEND, close, no_warning, numpy, sgd_step, tensor

X = np.float32([[1], [3]])


def line(w=2.0):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(w))
    return keras.Sequential([keras.Input((1,)), dense])


LEAVES = r"leaves the engine.*host_op.*stop_gradient"
if BACKEND == "tensorflow" and sys.modules["tensorflow"].__version__.startswith("2.20."):
    LEAVES += "|must be real number, not SymbolicTensor"  # `math` refuses it without a call.


@pytest.mark.parametrize(
    "outside",
    [
        np.exp,
        math.exp,
        # Eager TensorFlow and MLX hide `np.asarray`, from their own gradients too.
        np.mean if BACKEND in ("tensorflow", "mlx") else np.asarray,
        np.linalg.norm,
        lambda x: ops.convert_to_numpy(x),
        lambda x: line().predict(ops.reshape(x, (1, 1)), verbose=0),
    ],
)
def test_a_value_that_leaves_the_engine_is_refused(outside, run):
    with pytest.raises(TypeError, match=LEAVES):
        run(mg.grad(lambda x: x * tensor(outside(x + 0))))(tensor(1))


@pytest.mark.parametrize(
    "outside",
    [
        lambda net: np.matmul(X, net.weights[0]),
        lambda net: np.asarray(net.weights[0]),
        lambda net: net.weights[0].numpy(),
        lambda net: net.get_weights()[0],
        lambda net: math.exp(net(X)[0, 0]),
        lambda net: net.predict(X, verbose=0),
        lambda net: net.predict_on_batch(X),
    ],
)
@pytest.mark.parametrize("in_step", [False, True])
def test_a_weight_that_leaves_the_engine_is_refused(outside, in_step):
    def step(self, x):
        mg.grad(lambda: self.net(x) + outside(self.net), wrt=self.net)()

    model = stepping(step)
    with pytest.raises(TypeError, match=LEAVES):
        model.train_on_batch(X) if in_step else step(model, X)
    close(model.net.weights[0], [[1]])


@pytest.mark.parametrize("product", [operator.matmul, operator.mul])
def test_an_array_times_a_weight_is_right_or_refused(product, run):
    (w,) = line().weights
    try:
        close(run(mg.grad(lambda: product(X, w), wrt=w), [w])(), [[4]])
    except mg.Refusal as refusal:
        assert re.search(LEAVES, str(refusal))


def test_other_uses_of_values_are_not():
    model = line()

    def f(x):
        print(x, repr(x), f"{x}")
        constants = float(ops.stop_gradient(x)), float(model.weights[0].numpy()[0, 0]), np.exp(0.0)
        return np.float32(math.prod(constants)) * x * (1 + len(np.shape(x))) if x > 0 else x

    with no_warning():
        close(mg.grad(f)(tensor(3)), 6)


def test_a_weight_reached_by_closure_is_refused(run):
    model = line()
    with pytest.raises(ValueError, match=r"reads the variable '.*kernel' itself.*wrt="):
        run(lambda x: mg.grad(lambda w: ops.mean(model(x)))(model.trainable_weights))(tensor(X))
    with pytest.raises(ValueError, match="itself"):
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


@pytest.mark.skipif(not hasattr(ops, "grad"), reason="An older Keras has no `ops.grad`.")
def test_through_keras_s_own_grad(run):
    def cubes(z):
        return ops.sum(z**3)

    close(run(mg.grad(lambda z: ops.grad(cubes)(z)))(tensor([1, 2])), [6, 12])
    model = line()
    close(mg.grad(lambda: ops.grad(lambda x: model(x) ** 2)(tensor(X)), wrt=model)()[0], [[32]])
    if BACKEND == "torch":
        with pytest.raises(NotImplementedError, match=r"made outside.*multigrad\.grad"):
            mg.grad(ops.grad(cubes))(tensor([1, 2]))
    else:
        close(mg.grad(ops.grad(cubes))(tensor([1, 2])), [6, 12])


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
