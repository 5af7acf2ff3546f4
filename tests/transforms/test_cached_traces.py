"""Weights that are read in code that the engine has compiled, or will keep compiled."""

import functools

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from own_steps import stepping
from support import BACKEND, IS_STATELESS, close, compiled, tensor

if BACKEND == "jax":
    import jax

ONES = np.ones((2, 1), "float32")
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="It loads a SavedModel.")


class Compiled(keras.Layer):
    """y = w·x + b, with only the product compiled, so that `b` is read in any case."""

    def build(self, _):
        self.w, self.b = self.add_weight((), "zeros"), self.add_weight((), "zeros")
        self.product = compiled(lambda x: self.w.value * x)

    def call(self, x):
        return self.product(x) + 0 * self.b.value


class Decorated(keras.Layer):
    def build(self, _):
        self.w = self.add_weight((), "zeros")

    @(functools.partial(jax.jit, static_argnums=0) if BACKEND == "jax" else compiled)
    def call(self, x):
        return self.w * x


def used_before(kind=Compiled):
    (net := keras.Sequential([keras.Input((1,)), kind()]))(ONES)
    return net


def saved_and_loaded(folder):
    dense = keras.layers.Dense(1, None, False, "zeros")
    keras.Sequential([keras.Input((1,)), dense]).export(folder, verbose=False)
    return keras.Sequential([keras.Input((1,)), keras.layers.TFSMLayer(folder)])


@pytest.fixture(params=[Compiled, Decorated, pytest.param("saved", marks=only_tensorflow)])
def net(request, tmp_path):
    return saved_and_loaded(tmp_path) if request.param == "saved" else used_before(request.param)


def error(net, x):
    return ops.mean(ops.square(net(x) - 1))


def weight(net):
    return ops.sum(net.trainable_weights[0])


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_an_own_step_trains_them(net, run_eagerly):
    def step(self, x):
        loss, gradients = mg.value_and_grad(error, wrt=self.inner)(self.inner, x)
        self.optimizer.apply(gradients, self.inner.trainable_weights)
        return {"loss": loss}

    model = stepping(step, keras.optimizers.SGD(0.1), run_eagerly=run_eagerly)
    model.inner = net
    for expected in (0.2, 0.36):
        model.train_on_batch(ONES)
        close(weight(net), expected)


def test_an_own_step_reads_what_it_has_assigned():
    def step(self, x):
        before = self.inner(x)
        self.inner.weights[0].assign_add(2.0)
        return {"change": ops.mean(self.inner(x) - before)}

    model = stepping(step)
    model.inner = used_before()
    close(model.train_on_batch(ONES, return_dict=True)["change"], 2)


def test_fit_full_batch_trains_them(net):
    net.compile(mg.optimizers.BFGS(), "mse")
    assert mg.fit_full_batch(net, ONES, 3 * ONES).success
    close(weight(net), 3, 1e-4)


def test_wrt_follows_them(net):
    gradient = mg.grad(error, wrt=net)
    close(ops.sum(gradient(net, ONES)[0]), -2)
    (w := net.trainable_weights[0]).assign(w + 5)
    close(ops.sum(gradient(net, ONES)[0]), 8)
    second = mg.grad(lambda: gradient(net, ONES)[0], wrt=net)
    if BACKEND == "torch" and isinstance(net.layers[0], Decorated):
        with pytest.raises(NotImplementedError, match=r"under `torch\.compile`"):
            second()
    else:
        close(ops.sum(second()[0]), 2)


def test_a_loop_reads_what_it_has_assigned(net):
    def step(carry, x):
        (w := net.trainable_weights[0]).assign(w + x)
        return carry, ops.mean(net(ONES))

    close(mg.scan(step, 0.0, tensor([1.0, 2.0, 3.0]))[1], [1, 3, 6])
    close(weight(net), 6)


@only_tensorflow
def test_a_loaded_graph_under_xla(tmp_path):
    def step(self, x):
        gradients = mg.grad(error, wrt=self.inner)(self.inner, x)
        self.optimizer.apply(gradients, self.inner.trainable_weights)
        return {}

    model = stepping(step, keras.optimizers.SGD(0.1), jit_compile=True)
    model.inner = net = saved_and_loaded(tmp_path)
    model.train_on_batch(ONES)
    net.compile(mg.optimizers.BFGS(), "mse", jit_compile=True)
    with pytest.raises(NotImplementedError, match="jit_compile=False"):
        mg.fit_full_batch(net, ONES, ONES)
    close(weight(net), 0.2)


def test_a_trace_from_one_wrt_does_not_serve_another():
    a, b = keras.Variable(2.0), keras.Variable(3.0)
    product = compiled(lambda x: a.value * b.value * x)
    for w, expected in ((a, 3), (b, 2), (a, 3)):
        close(mg.grad(product, wrt=w)(tensor(1)), expected)


def test_lift_gives_them_other_values():
    net = used_before()
    pure, variables = mg.lift(net, ONES)
    assert len(variables) == 2
    for value in (2, 3):
        close(pure([tensor(value), tensor(0)], ONES), value * ONES)


@only_tensorflow
def test_lift_refuses_a_loaded_graph(tmp_path):
    with pytest.raises(NotImplementedError, match=r"TFSMLayer.*wrt="):
        mg.lift(saved_and_loaded(tmp_path), ONES)


def test_the_body_of_a_loop_that_has_run_before():
    w = keras.Variable(2.0)

    def body(x, _):
        return w.value * x, x

    def cube():
        return ops.scan(body, tensor(1), ops.zeros(3))[0]

    close(cube(), 8), close(mg.grad(cube, wrt=w)(), 12)
    w.assign(3)
    close(mg.grad(cube, wrt=w)(), 27)
    pure, _ = mg.lift(cube)
    close(pure([tensor(3)]), 27), close(pure([tensor(4)]), 64)
    close(mg.grad(lambda v: pure([v]) + pure([2 * v]))(1.0), 27)


def test_a_compiled_gradient_follows_the_weights_or_is_refused():
    w = keras.Variable(1.0)
    gradient = compiled(mg.grad(lambda x: w * w * x, wrt=w))
    if IS_STATELESS:
        with pytest.raises(ValueError, match=r"inside (`jax\.jit`|MLX's own).*multigrad\.lift"):
            gradient(tensor(1))
    else:
        close(gradient(tensor(1)), 2)
        w.assign(5)
        close(gradient(tensor(1)), 10)


def test_a_loop_body_that_is_kept_sees_each_assignment():
    w, other, count = keras.Variable(1.0), keras.Variable(1.0), keras.Variable(1.0, trainable=False)

    def body(total, _):
        return total + count, total

    def looped():
        return ops.scan(body, ops.zeros(()), ops.zeros(1))[0]

    def around_a_write():
        before = looped()
        mg.grad(lambda: (count.assign_add(1.0), other * other)[1], wrt=other)()
        return w * (looped() - before)

    slope = mg.grad(lambda: w * looped(), wrt=w)
    close(slope(), 1)
    count.assign(5.0)
    close(slope(), 5)
    close(mg.grad(around_a_write, wrt=w)(), 1)


def test_a_mapped_layer_can_be_lifted():
    (dense := keras.layers.Dense(1, use_bias=False)).build((None, 1))
    pure, _ = mg.lift(mg.vmap(dense), x := ops.ones((100, 1, 1)))
    close(mg.grad(lambda w: pure([w], x))(ops.ones((1, 1))), [[100]])


def test_forward_mode_takes_a_custom_gradient_that_fills_in_zeros():
    @ops.custom_gradient
    def gated(x):
        def backward(*dy, upstream=None):
            dy = dy[0] if upstream is None else upstream
            return ops.where(x > 0, 3 * dy, ops.zeros_like(dy))

        return x * 1, backward

    close(mg.jvp(gated, (tensor([1, -1]),), (tensor([1, 1]),))[1], [3, 0])


def test_a_compiled_layer_gets_the_weights_of_a_stateless_call():
    net = used_before(Decorated)
    slope = mg.grad(lambda w: net.stateless_call([w], [], tensor(ONES[:1]))[0] ** 2)
    close(slope(3.0), 6)
