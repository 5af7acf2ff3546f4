"""`wrt=` and `lift`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from own_steps import stepping
from sample_layers import Total
from sample_ops import declare, tripled_slope
from support import BACKEND, close, no_warning, numpy, sgd_step, tensor

X = np.float32([[1], [3]])


def line(w=2.0, *after, **kwargs):
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(w), **kwargs)
    return keras.Sequential([keras.Input((1,)), dense, *after])


def test_the_result_is_shaped_like_wrt_and_dense(run):
    a, unused = keras.Variable(2.0), keras.Variable([1.0, 1.0])
    frozen, table = keras.Variable(5.0, trainable=False), keras.layers.Embedding(3, 1)
    table.build()

    def f(x):
        return tripled_slope(a * frozen * x) + ops.sum(table(tensor([2, 2], "int32")))

    gradient = mg.grad(f, wrt={"pair": (a, unused), "frozen": frozen, "layer": table, "again": a})
    with no_warning():
        found = run(gradient, [a, unused, frozen, *table.weights])(tensor(7))
    close(found["pair"][0], 105), close(found["again"], 105), close(found["frozen"], 42)
    close(found["pair"][1], [0, 0]), close(found["layer"][0], [[0], [0], [2]])


def test_values_aux_and_jacobians():
    model = line()
    (value, aux), (dw, db) = mg.value_and_grad(
        lambda: (ops.sum(model(X)), 4.0), has_aux=True, wrt=model
    )()
    close(ops.stack([value, aux, dw[0, 0], db[0]]), [8, 4, 4, 2])
    dw, db = mg.jacobian(model, wrt=model)(X)
    close(dw, X.reshape(2, 1, 1, 1)), close(db, np.ones((2, 1, 1)))


@pytest.mark.slow
def test_what_the_function_writes_is_written_once():
    norm, total = keras.layers.BatchNormalization(momentum=0.5), Total(streams=2)
    drop, count = mg.random.Dropout(0.5, seed=0), keras.metrics.Sum()
    model = line(1.0, total, norm, drop)
    mg.jacobian(lambda: (count.update_state(1.0), model(X, training=True))[1], wrt=model)()
    close(total.state, X), close(norm.moving_mean, [1]), close(count.result(), 1)
    close(drop.generator.state, [0, 1])


def test_regularizers_and_added_losses_count():
    model = line(2.0, kernel_regularizer=keras.regularizers.L2(0.5), activity_regularizer=ops.sum)
    model.compile(loss="mse")
    x = tensor(
        [[3]]
    )  # One row, as only later versions of Keras average the activity over the batch.
    dw, _ = mg.grad(lambda: model.compute_loss(x, x, model(x)), wrt=model)()
    close(dw, [[18 + 2 + 3]])  # From the error, the regularizer and the activity.


class Penalized(keras.Layer):
    def build(self, _):
        self.w = self.add_weight((), "ones")

    def call(self, x):
        self.add_loss(ops.mean(ops.square(self.w * x)))
        return self.w * x


def test_added_losses_can_be_read_afterwards(run):
    net = keras.Sequential([keras.Input((1,)), Penalized()])

    def read(x):
        for _ in range(2):  # Each call of a model replaces the losses of the last.
            mg.value_and_grad(net, wrt=net)(x)
        by_weights = sum(net.losses)
        mg.grad(net)(3 * x)
        return by_weights, sum(net.losses)

    close(ops.stack(run(read, net.weights)(tensor([[2]]))), [4, 36])


def test_added_losses_can_be_read_afterwards_in_an_own_step():
    def step(self, x):
        mg.value_and_grad(self.net, wrt=self.net)(x)
        return {"added": sum(self.net.losses)}

    model = stepping(step)
    model.net.add(Penalized())
    close(model.train_on_batch(np.float32([[2]]), return_dict=True)["added"], 4)


def test_added_losses_keep_their_slope_and_may_be_counted_in_a_map():
    net = keras.Sequential([keras.Input((1,)), Penalized()])

    def afterwards(x):
        mg.grad(net, wrt=net)(x)
        return sum(net.losses)

    close(mg.grad(afterwards)(X), X), close(mg.grad(afterwards, wrt=net)(X)[0], 10)
    per_row = mg.vmap(mg.grad(lambda row: net(row[None]) + sum(net.losses), wrt=net))
    close(per_row(X)[0], [3, 21]), close(mg.vmap(afterwards)(X[:, None]), [1, 9])


@pytest.mark.slow
def test_a_float8_layer_that_the_loss_does_not_use_keeps_its_scales():
    used, called, unused = layers = [keras.layers.Dense(1, None, False, "ones") for _ in range(3)]
    for layer in layers:
        layer.build((None, 1))
        layer.quantize("float8")
        layer.inputs_scale.assign(0.5)

    def step(self, x):
        def loss():
            return ops.sum(used(x, training=True)), called(x, training=True)

        self.optimizer.apply(mg.grad(loss, has_aux=True, wrt=self)()[0], self.trainable_weights)
        return {}

    model = stepping(step)
    model.parts = layers
    if BACKEND == "mlx":
        with pytest.raises(ValueError, match="Unsupported dtype for MLX: float8"):
            model.train_on_batch(X)
        return
    model.train_on_batch(X)
    close(ops.max(used.inputs_amax_history), 3), close(used.kernel, [[-3]], 0.1)
    for layer in (called, unused):
        close(layer.inputs_scale, 0.5), close(layer.kernel_scale, 1), close(layer.kernel, [[1]])


def test_a_forward_pass_left_outside_is_refused():
    def step(self, x):
        y = self.net(x)
        gradients = mg.grad(lambda: ops.mean(y), wrt=self.net)()
        self.optimizer.apply(gradients, self.net.trainable_weights)
        return {}

    model = stepping(step)
    with pytest.raises(ValueError, match=r"reads none of.*Call the model inside"):
        model.fit(X, verbose=0)
    close(model.net.weights[0], [[1]])


@pytest.mark.parametrize("decay", [lambda w: 0, ops.sum])
def test_a_forward_pass_on_another_thread_is_refused(decay):
    model = line(use_bias=False)

    def loss():
        with ThreadPoolExecutor(1) as pool:
            (y,) = pool.map(model, [X])
        return y + decay(model.weights[0])

    with pytest.raises(ValueError, match="kernel' was read on another thread"):
        mg.grad(loss, wrt=model)()


def test_a_forward_pass_on_another_thread_is_refused_in_an_own_step():
    def step(self, x):
        with ThreadPoolExecutor(1) as pool:
            mg.grad(lambda: pool.submit(self.net, X).result() + x, wrt=self.net)()

    with pytest.raises(ValueError, match="on another thread"):
        stepping(step).train_on_batch(X)


def test_another_thread_may_use_the_model_meanwhile():
    model, (has_begun, has_served) = line(), (threading.Lock(), threading.Lock())
    has_begun.acquire(), has_served.acquire()

    def loss():
        has_begun.release(), has_served.acquire(timeout=60)  # As if it were computing.
        return model(X)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (has_begun.acquire(timeout=60), model(X), has_served.release()))
        close(mg.grad(loss, wrt=model)()[0], [[4]])


def test_nesting_in_any_order(run):
    w = keras.Variable(2.0)

    def f(x):
        return w * w * w * x * x

    close(run(mg.grad(mg.grad(f), wrt=w), [w])(tensor(5)), 120)
    close(run(mg.grad(mg.grad(f, wrt=w)), [w])(tensor(5)), 120)
    close(run(mg.grad(mg.grad(f, wrt=w), wrt=w), [w])(tensor(5)), 300)


def test_inside_a_layer_in_fit_and_under_mixed_precision():
    class Sensitivity(keras.Layer):
        def __init__(self):
            super().__init__()
            self.w = self.add_weight((), keras.initializers.Constant(2.0))

        def call(self, x):
            return x * ops.cast(mg.grad(lambda: self.w * self.w * self.w, wrt=self)()[0], x.dtype)

    for policy in ("float32", "mixed_bfloat16"):
        keras.config.set_dtype_policy(policy)
        close(sgd_step(keras.Sequential([keras.Input((1,)), Sensitivity()]), X)[0], 48)
    model = line()
    assert [ops.dtype(each) for each in mg.grad(model, wrt=model)(X)] == ["float32"] * 2


def test_remat_and_spectral_normalization_are_as_under_a_tape():
    model = line()
    close(mg.grad(keras.remat(lambda x: model(x) ** 2), wrt=model)(tensor(X))[0], [[40]])
    normalized = keras.layers.SpectralNormalization(
        keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(4))
    )
    normalized.build((None, 1))
    dw, _ = mg.grad(
        lambda: mg.grad(lambda x: normalized(x, training=True) ** 2)(X), wrt=normalized
    )()
    close(normalized.layer.kernel, [[1]]), close(dw, [[16]])


def test_a_torch_module_is_refused_and_other_engines_layers_work():
    if BACKEND == "torch":
        import torch

        layer = keras.layers.TorchModuleWrapper(torch.nn.Linear(1, 1), name="own")
        for use in (lambda: mg.grad(layer, wrt=layer.weights)(X), lambda: mg.lift(layer, X)):
            with pytest.raises(NotImplementedError, match="'own', a torch module"):
                use()
    else:
        model = line()
        close(mg.grad(lambda: tensor(X) @ model.weights[0].value, wrt=model)()[0], [[4]])


def test_lift_finds_frozen_variables_and_makes_an_op_of_layers():
    model = line(2.0, keras.layers.BatchNormalization(epsilon=3.0))
    pure, variables = mg.lift(lambda x: model(x, training=False), X)
    assert set(map(id, variables)) == set(map(id, model.weights))
    values = [
        3 * ops.ones((1, 1)) if each is model.weights[0] else each.value for each in variables
    ]
    close(pure(values, X), 1.5 * X), close(model(X), X)

    def backward(dy, values, x):
        return keras.tree.map_structure(lambda each: 10 * each, mg.vjp(pure, values, x)[1](dy))

    op = declare(lambda values, x: pure(values, x), backward)

    class Around(keras.Layer):
        def __init__(self):
            super().__init__()
            self.inner = model

        def call(self, x):
            return op(variables, x)

    close(sgd_step(keras.Sequential([keras.Input((1,)), Around()]), X)[0], [[20]])


def test_lift_builds_layers():
    dense = keras.layers.Dense(
        1, kernel_initializer=mg.random.Initializer(seed=keras.random.SeedGenerator(0))
    )
    pure, variables = mg.lift(dense, X)
    close(pure(variables, X), X @ numpy(mg.random.Initializer(seed=0)((1, 1))))


def on_another_path():
    a, b = keras.Variable(1.0), keras.Variable(1.0, name="b")
    mg.lift(lambda first: (a if first else b) * 1, True)[0]([1.0], False)


def partly_built():
    late = keras.layers.Dense(1)
    (model := keras.Model()).parts = [line(), late]
    mg.grad(lambda: late(X), wrt=model)()


def assigning():
    w = keras.Variable(1.0)
    mg.grad(lambda: w.assign(2 * w) * w, wrt=w)()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.grad(lambda: 1.0, wrt=[])(), "holds no variable"),
        (lambda: mg.grad(lambda: 1.0, wrt=line(trainable=False))(), "holds no variable"),
        (lambda: mg.grad(lambda: 1.0, wrt=keras.layers.Dense(1))(), "is not built"),
        (lambda: mg.grad(lambda: 1.0, wrt=[ops.ones(2)])(), r"wrt\[0\] is <tensor.*argnums"),
        (
            lambda: mg.grad(lambda: 1.0, wrt=keras.Variable(1, dtype="int32", trainable=False))(),
            "needs floats.*int32",
        ),
        (lambda: mg.jacobian(ops.add, 1, wrt=line()), "not both"),
        (partly_built, "built a layer of `wrt`"),
        (assigning, "no gradient flows through `assign`"),
        (lambda: mg.lift(Total(streams=2), X), "must be pure.*state_0"),
        (lambda: mg.lift(lambda: mg.random.Dropout(0.5, seed=0)(X, training=True)), "must be pure"),
        (lambda: mg.lift(line(), keras.Input((1,))), "symbolic"),
        (lambda: mg.lift(line(), X)[0]([1.0], X), r"shapes \[\(1, 1\), \(1,\)\]"),
        (on_another_path, "'b', which it did not on the example"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


IN_A_LAYER = {  # Each gives w·x, for `net(x)` = w·x at x = 1.
    "wrt": lambda net, x: mg.grad(lambda: net(x) ** 2 / 2, wrt=net)()[0] * x,
    "checkpoint": lambda net, x: mg.checkpoint(net)(x),
    "jvp": lambda net, x: mg.jvp(net, (x,), (x,))[1],
    "fixed_point": lambda net, x: mg.ops.fixed_point(x, (x,), fn=lambda z, x: net(x) + 0 * z),
}


@pytest.mark.parametrize("name", IN_A_LAYER)
def test_a_float32_sublayer_keeps_its_digits_in_a_mixed_layer(name):
    class Mixed(keras.Layer):
        def build(self, shape):
            start = keras.initializers.Constant(1.001)  # That is 1 in bfloat16.
            self.net = keras.layers.Dense(1, None, False, start, dtype="float32")
            self.net.build(shape)

        def call(self, x):
            return IN_A_LAYER[name](self.net, ops.cast(x, "float32"))

    model = keras.Sequential([keras.Input((1,)), Mixed(dtype="mixed_bfloat16")])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(np.ones((1, 1)), np.ones((1, 1)), verbose=0)
    close(model.weights[0], [[0.999]])
