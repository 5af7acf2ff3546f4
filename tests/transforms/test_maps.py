import importlib

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from sample_layers import Counter
from sample_ops import (
    declare,
    dense_layer,
    rounded_product,
    softplus,
    tripled_slope,
    with_custom_gradient,
)
from support import BACKEND, close, compiled, numpy, sgd_step, tensor
from sweeps import sweep_on

X = np.float32([[1, 2], [3, 4], [5, 6]])
clipped = mg.ops.clip_gradient.with_options(norm=1.0)


def test_axes_follow_jax(run):
    def f(p, label, scale):
        assert label == "static"
        return {"sum": p["a"] + p["b"] * scale, "both": (p["a"], 1.0)}

    mapped = mg.vmap(f, ({"a": 0, "b": -1}, None), {"sum": 1, "both": 0})
    y = run(lambda x: mapped({"a": x, "b": ops.transpose(x)}, "static", scale=x[:, 0]))(tensor(X))
    close(y["sum"], (X + X * X[:, :1]).T)
    close(y["both"][0], X)
    close(y["both"][1], [1, 1, 1])
    close(mg.vmap(lambda x, w: (x[None] @ w)[0], (0, None))(X, X.T), X @ X.T)
    assert tuple(mg.vmap(softplus)(X[:0]).shape) == (0, 2)


@pytest.mark.parametrize("rows", [3, 40])
def test_rules_are_kept_on_both_sides_of_a_gradient(run, rows):
    x = np.random.default_rng(0).normal(size=(rows, 2)).astype("float32")
    dx, dw = run(mg.grad(mg.vmap(rounded_product, (0, None)), (0, 1)))(tensor(x), tensor([2, 3]))
    close(dx, np.ones_like(x) * [2, 3])
    close(dw, x.sum(0), 1e-5)
    close(run(mg.vmap(mg.grad(rounded_product, 1), (0, None)))(tensor(x), tensor([2, 3])), x)


def test_each_row_is_clipped_alone_as_in_a_loop(run):
    units = X / np.linalg.norm(X, axis=1, keepdims=True)
    each = mg.vmap(lambda w, x: ops.sum(clipped(w) * x), (0, 0))
    close(run(mg.grad(each))(tensor(X), tensor(X)), units)
    for op in (
        clipped,
        declare(lambda x: x * 1, lambda dy: dy / ops.norm(dy)),
        with_custom_gradient(lambda dy, _: dy / ops.norm(dy)),
    ):
        shared = mg.vmap(lambda w, x, op=op: ops.sum(op(2 * w) * x), (None, 0))
        close(run(mg.grad(shared))(ops.ones(2), tensor(X)), 2 * units.sum(0))


def test_closures_over_tensors_and_weights(run):
    weight = keras.Variable([2.0, 3.0])

    def f(x, scale):
        return mg.vmap(lambda row: tripled_slope(weight) * tripled_slope(scale) * row)(x)

    close(run(mg.grad(f, 1))(tensor(X), tensor(1)), 3 * np.sum(X * [2, 3]))
    close(run(mg.grad(f, wrt=weight), [weight])(tensor(X), tensor(2)), 6 * X.sum(0))


def test_what_the_engine_cannot_vectorize_is_looped_with_its_rule(run):
    branching = declare(
        lambda x: x * 1, lambda dy, x: ops.cond(ops.sum(x) > 4, lambda: 2 * dy, lambda: -dy)
    )
    wanted = np.float32([[-1, -1], [2, 2], [2, 2]])
    close(run(mg.grad(mg.vmap(branching)))(tensor(X)), wanted)
    close(run(mg.vmap(mg.grad(branching)))(tensor(X)), wanted)
    in_python = mg.vmap(lambda x: tripled_slope(x) if ops.sum(x) > 4 else -x)
    close(mg.grad(in_python)(X), [[-1, -1], [3, 3], [3, 3]])
    close(in_python(np.tile(X, (20, 1))), np.tile(X * [[-1], [1], [1]], (20, 1)))


@pytest.mark.parametrize("rows", [3, 40])
def test_a_sum_in_place_is_as_in_a_loop(run, rows):
    def total(row):
        out = ops.zeros(2)
        out += row
        out *= row
        return out

    x = np.resize(X, (rows, 2))
    close(run(mg.vmap(total))(tensor(x)), x * x)
    close(run(mg.grad(mg.vmap(total)))(tensor(x)), 2 * x)
    close(run(mg.vmap(mg.grad(total)))(tensor(x)), 2 * x)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_forward_may_close_over_the_row(run, rows):
    def scaled(w, row):
        return declare(lambda w: w * row, lambda dy: 3 * dy)(w)

    x, w = np.resize(X, (rows, 2)), tensor([2, 3])
    mapped = mg.vmap(scaled, (None, 0))
    close(run(mapped)(w, tensor(x)), x * [2, 3])
    close(run(mg.grad(mapped))(w, tensor(x)), [3 * rows] * 2)
    close(run(mg.vmap(mg.grad(scaled), (None, 0)))(w, tensor(x)), np.full_like(x, 3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [layers.GRU, layers.LSTM])
@sweep_on("jax", "GRU")
def test_a_recurrent_layer_gives_what_it_does_for_a_batch(kind):
    layer, x = kind(2), tensor(X[..., None] / 6)
    layer.build(x.shape)
    (plain := kind(2, use_cudnn=False)).build(x.shape)  # cuDNN's results have fewer right digits.
    plain.set_weights(layer.get_weights())
    mapped = mg.vmap(lambda row: layer(row[None])[0])
    close(mapped(x), numpy(plain(x)))
    close(mg.grad(mapped)(x), numpy(mg.grad(plain)(x)))


def test_host_code_that_fails_is_not_called_again():
    calls = []

    @mg.host_op("(n)->(n)")
    def failing(x):
        calls.append(x)
        raise RuntimeError("It diverged.")

    with pytest.raises(RuntimeError, match="It diverged"):
        mg.vmap(failing)(X)
    assert len(calls) == 1


@pytest.mark.slow
@sweep_on("jax", "eager")
@sweep_on("tensorflow", "compiled")
def test_fixed_points_and_loops(run):
    def root(a):
        return mg.ops.fixed_point(1.0, (a,), fn=lambda z, a: (z + a / z) / 2)

    def twice(x):
        return ops.scan(lambda z, _: (tripled_slope(z),) * 2, x, ops.zeros(2))[0]

    a = tensor([4, 9])
    close(run(mg.grad(mg.vmap(root)))(a), [1 / 4, 1 / 6], 1e-5)
    close(run(mg.vmap(mg.grad(root)))(a), [1 / 4, 1 / 6], 1e-5)
    close(run(mg.grad(mg.vmap(twice)))(a), [9, 9])
    close(run(mg.vmap(mg.grad(twice)))(a), [9, 9])


def test_a_mapped_host_op_keeps_its_rule(run):
    op = mg.host_op("(n),(n)->()")(lambda x, w: x @ w)
    op.backward(lambda dy, x, w: (3 * dy * w, 3 * dy * x))
    dx, dw = run(mg.grad(mg.vmap(op, (0, None)), (0, 1)))(tensor(X), tensor([1, 2]))
    close(dx, [[3, 6]] * 3)
    close(dw, 3 * X.sum(0))
    close(run(mg.vmap(mg.grad(op, 1), (0, None)))(tensor(X), tensor([1, 2])), 3 * X)


def test_a_backward_that_closes_over_a_row_is_right_or_refused():
    def scaled(x, scale):
        op = mg.op(lambda x: x * 1, linear=True)
        op.backward(lambda dy: dy * scale)
        return op(x)

    close(compiled(mg.vmap(mg.grad(scaled)))(tensor(X), tensor(X)), X)
    outside = compiled(mg.grad(mg.vmap(scaled)))
    if BACKEND == "torch":
        close(outside(tensor(X), tensor(X)), X)
    else:
        with pytest.raises(ValueError, match=r"closes over.*Pass it in as an input"):
            outside(tensor(X), tensor(X))


def test_masks_reach_each_row():
    x = layers.Masking()(np.float32([[[[2], [4], [0]]], [[[6], [0], [0]]]]))
    close(mg.vmap(layers.GlobalAveragePooling1D())(x), [[[3]], [[6]]])
    rows, pool = np.float32([[[2], [4], [0]]]), layers.GlobalAveragePooling1D()
    close(pool(mg.vmap(layers.Masking())(rows)), [[3]])
    close(pool(mg.jvp(layers.Masking(), (rows,), (rows,))[0]), [[3]])


def test_a_custom_gradient_of_keras_s_is_kept():
    @ops.custom_gradient
    def stepped(x):
        return ops.round(
            x
        ), lambda *args, upstream=None: 3 * (args[0] if upstream is None else upstream)

    close(compiled(mg.grad(mg.vmap(stepped)))(tensor(X)), np.full_like(X, 3))


def test_a_batch_of_one_sequence_times_a_shared_matrix():
    x, w = (np.float32(np.random.default_rng(0).normal(size=s)) for s in [(8, 3, 3), (3, 2)])
    mapped = mg.vmap(lambda row, w: ops.matmul(row[None], w)[0], (0, None))
    close(compiled(mapped)(tensor(x), tensor(w)), x @ w, 1e-5)
    dx, dw = compiled(mg.grad(mapped, (0, 1)))(tensor(x), tensor(w))
    close(dx, np.broadcast_to(w.sum(1), x.shape), 1e-5)
    close(dw, np.outer(x.sum((0, 1)), [1, 1]), 1e-5)


@pytest.mark.slow
def test_loops_under_xla():
    def root(a):
        return mg.ops.fixed_point(1.0, (a,), fn=lambda z, a: (z + a / z) / 2)

    def halved(x):
        return ops.while_loop(lambda x: x > 1, lambda x: (x / 2,), (x,))[0]

    a = tensor([4, 9])
    close(compiled(mg.vmap(halved), xla=True)(a), [1, 9 / 16])
    close(compiled(mg.grad(mg.vmap(root)), xla=True)(a), [1 / 4, 1 / 6], 1e-5)
    close(compiled(mg.vmap(mg.grad(root)), xla=True)(a), [1 / 4, 1 / 6], 1e-5)


def test_a_layer_may_be_built_inside():
    layer = layers.Dense(1)
    close(mg.vmap(lambda x: layer(x[None])[0])(X), X @ numpy(layer.kernel), 1e-5)


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.BatchNormalization(),
        lambda: layers.Dropout(0.5),
        lambda: layers.Dropout(0.5, seed=0),
        lambda: mg.random.Dropout(0.5, seed=0),
        lambda: Counter(),
    ],
)
def test_writes_and_draws_are_refused_and_change_nothing(make, rows):
    layer = make()
    layer.build((2, 2))
    before = [numpy(each).copy() for each in layer.variables]
    with pytest.raises((ValueError, NotImplementedError), match=r"(?s)vmap|or map"):
        mg.vmap(lambda x: layer(x, training=True))(np.ones((rows, 2, 2), "float32"))
    for variable, value in zip(layer.variables, before, strict=True):
        close(variable, value)


class PerRow(keras.Layer):
    def __init__(self):
        super().__init__()
        self.w = self.add_weight((), keras.initializers.Constant(1.0))

    def call(self, x):
        return mg.vmap(lambda row: rounded_product(row, tripled_slope(self.w)))(x)


def test_in_a_layer_with_an_open_batch(jit):
    model = keras.Sequential([keras.Input((2,)), PerRow()])
    close(model.predict(X, batch_size=2, verbose=0), X)
    close(sgd_step(model, X, jit_compile=jit)[0], 3 * X.sum())


def test_in_a_loss():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2, None, False, "identity")])

    def loss(_, y):  # Each row's Hessian is 6·diag(y).
        return ops.sum(ops.square(mg.vmap(mg.hessian(lambda row: ops.sum(row**3)))(y)))

    close(sgd_step(model, X, loss=loss)[0], 72 * X.T @ X, 1e-5)


class Clipping(mg.Model):
    def train_step(self, x):
        gradient = mg.grad(lambda row: ops.sum(self(row[None])), wrt=self)
        kernel, bias = mg.vmap(gradient)(x)
        self.optimizer.apply(
            [ops.sum(ops.minimum(kernel, 3), 0), ops.sum(bias, 0)], self.trainable_weights
        )
        return {}


def test_per_example_gradients_in_a_step(jit):
    inputs = keras.Input((2,))
    model = Clipping(inputs, dense_layer(1)(inputs))
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(1.0), jit_compile=jit)
    model.fit(X, batch_size=2, shuffle=False, verbose=0)
    close(before[0] - model.get_weights()[0], [[7], [8]], 1e-5)
    close(model.get_weights()[1], [-3])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.vmap(ops.add)(X, X[:2]), r"args\[0\] has 3 slices and args\[1\] has 2"),
        (lambda: mg.vmap(ops.add)(X, X[:1]), "one size"),
        (lambda: mg.vmap(ops.add)(X, 1.0), r"axis 0 for args\[1\]"),
        (lambda: mg.vmap(ops.add, (0,))(X, X), "`in_axes` has"),
        (lambda: mg.vmap(ops.sin, None)(X), "no argument to map"),
        (lambda: mg.vmap(ops.sin, "0"), "`in_axes` holds '0'"),
        (lambda: mg.vmap(ops.sin, 0, 2)(X), "`out_axes` has 2"),
        (lambda: mg.vmap(ops.sin, 0, None)(X), "`out_axes` has None"),
        (lambda: mg.vmap(lambda x: None)(X), "must return a tensor"),
        (lambda: mg.vmap(layers.Identity(activity_regularizer=ops.sum))(X), "can't add a loss"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


if BACKEND == "tensorflow":

    def test_a_graph_holds_no_loop():
        both = mg.grad(mg.vmap(mg.grad(lambda x: softplus(clipped(x)))))
        graph = compiled(both).get_concrete_function(tensor(X)).graph.as_graph_def()
        assert "Exp" in str(graph) and "While" not in str(graph)

    @pytest.mark.slow
    def test_sizes_that_differ_at_run_time():
        import tensorflow as tf

        signature = [tf.TensorSpec([None])] * 2
        for f in (mg.vmap(ops.add), lambda x, v: mg.jvp(ops.sin, (x,), (v,))[1]):
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"(args|tangents)\[.\] has"):
                tf.function(lambda a, b, f=f: f(a, b), signature)(ops.ones(3), ops.ones(1))


def test_an_rnn_with_dropout_can_be_mapped_in_inference():
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    rnn = keras.layers.SimpleRNN(1, None, dropout=0.5, recurrent_dropout=0.5, **ones)
    rnn.build((1, 2, 1))
    rows = ops.reshape(ops.arange(4.0), (2, 1, 2, 1))
    close(mg.vmap(lambda row: rnn(row, training=False))(rows), [[[1]], [[5]]])
    with pytest.raises(mg.Refusal, match="must be pure"):
        mg.vmap(lambda row: rnn(row, training=True))(rows)


def test_gradients_of_rows_through_code_that_the_engine_compiled():
    def product(x, w):
        return x @ w

    if BACKEND == "torch":
        product = importlib.import_module("torch").compile(product, backend="eager")
    else:
        product = compiled(product)
    rows, w = tensor([[1, 2], [3, 4]]), tensor([[1], [1]])
    slopes = mg.vmap(lambda x: mg.grad(lambda w: product(ops.sin(x)[None] * w[0], w))(w))(rows)
    first, second = np.sin([[1, 3], [2, 4]])
    close(slopes[..., 0], np.transpose([2 * first + second, second]), 1e-5)
