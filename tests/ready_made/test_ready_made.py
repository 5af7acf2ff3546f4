import multigrad as mg
import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from scipy import special
from support import BACKEND, close, compiled, numpy, sgd_step, tensor

X = np.float32([[-1.6, -0.3, 0.4, 1.2], [2.7, -0.8, -0.1, -2.2]])
DY = np.float32([[1, -2, 3, 0.5], [4, 1, -1, 2]])
U = (X - 0.5) / 2
OPEN = np.float32([[0, 0, 1, 1], [1, 1, 0, 0]])
SPIKE = {"threshold": 0.5, "width": 2}


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@pytest.mark.parametrize(
    ("name", "options", "y", "dx"),
    [
        ("straight_through", {}, X.round(), DY),
        ("straight_through", {"fn": "floor"}, np.floor(X), DY),
        ("straight_through", {"fn": "sign"}, np.sign(X), DY),
        ("straight_through", {"fn": ops.tanh}, np.tanh(X), DY),
        ("reverse_gradient", {}, X, -DY),
        ("clip_gradient", {"value": 1.5}, X, DY.clip(-1.5, 1.5)),
        ("clip_gradient", {"norm": 2}, X, 2 * DY / np.linalg.norm(DY)),
        ("clip_gradient", {"norm": 20}, X, DY),
        ("spike", SPIKE, X > 0.5, DY * np.maximum(0, 1 - abs(U)) / 2),
        ("spike", {**SPIKE, "surrogate": "sigmoid"}, X > 0.5, DY / (4 * np.cosh(U / 2) ** 2) / 2),
        ("spike", {**SPIKE, "surrogate": "arctan"}, X > 0.5, DY / (np.pi * (1 + U * U)) / 2),
        ("block_relu", {"block_size": 2}, X * OPEN, DY * OPEN),
    ],
)
def test_formulas(name, options, y, dx):
    op = getattr(mg.ops, name).with_options(**options)
    output, pull = mg.vjp(op, X)
    close(output, y)
    close(pull(DY)[0], dx)
    mg.testing.check_op(op, X, order=int(name == "block_relu"))


@pytest.mark.parametrize(("signed", "low", "high"), [(True, -2, 1), (False, 0, 3)])
def test_learned_step_quantize(signed, low, high):
    op, step = (
        mg.ops.learned_step_quantize.with_options(bits=2, signed=signed),
        np.float32([[0.5], [1]]),
    )
    v = X / step
    inside, level = (low < v) & (v < high), v.clip(low, high).round()
    y, pull = mg.vjp(op, X, step)
    close(y, level * step)
    close(pull(DY)[0], DY * inside)
    close(pull(DY)[1], np.sum(DY * (level - v * inside), 1, keepdims=True) / np.sqrt(4 * high))
    assert np.isnan(numpy(op(X, -1.0))).all()
    mg.testing.check_op(op, X, step, order=0)


def test_a_scheduled_reversal_scale():
    class Reverse(keras.Layer):
        def build(self, _):
            self.scale = self.add_weight((), "ones", trainable=False)

        def call(self, x):
            return mg.ops.reverse_gradient(x, self.scale)

    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros"), Reverse()]
    )
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: ops.sum(y))
    schedule = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: model.layers[1].scale.assign(10**epoch)
    )
    model.fit(np.ones((1, 1)), np.ones((1, 1)), epochs=3, callbacks=[schedule], verbose=0)
    close(model.weights[0], [[111]])


def all_paths(n, m):
    if (n, m) == (1, 1):
        return [[(0, 0)]]
    before = [(i, j) for i, j in [(n - 1, m), (n, m - 1), (n - 1, m - 1)] if i and j]
    return [[*path, (n - 1, m - 1)] for i, j in before for path in all_paths(i, j)]


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(1, 4), st.integers(1, 5), st.sampled_from([1e-4, 0.1, 3.0]))
def test_soft_dtw_is_the_soft_minimum_over_all_alignments(n, m, gamma):
    a, b = random(2, n, 3) + 100, random(2, m, 3, seed=1) + 100
    gaps = np.float64(a)[:, :, None] - b[:, None]
    paths = np.zeros((len(every := all_paths(n, m)), n, m))
    for matrix, path in zip(paths, every, strict=True):
        matrix[tuple(zip(*path, strict=True))] = 1
    scores = -np.einsum("pij,bijf->bp", paths, gaps**2) / gamma
    pulls = 2 * np.einsum("b,bp,pij,bijf->bijf", [1, -2], special.softmax(scores, 1), paths, gaps)
    y, pull = mg.vjp(mg.ops.soft_dtw.with_options(gamma=gamma), a, b)
    close(y, -gamma * special.logsumexp(scores, 1), 1e-5)
    da, db = pull(np.float32([1, -2]))
    close(da, pulls.sum(2), 1e-4)
    close(db, -pulls.sum(1), 1e-4)


@pytest.mark.parametrize("chunk_size", [1, 3, 7, 100])
def test_linear_cross_entropy(chunk_size):
    hidden, kernel, dy = random(2, 3, 4) * 9, random(4, 7, seed=1), random(2, 3, seed=2)
    labels = np.int32([[0, 6, -1], [3, 3, 5]])
    op = mg.ops.linear_cross_entropy.with_options(chunk_size=chunk_size, ignore_class=-1)
    logits, onehot, kept = np.float64(hidden) @ kernel, np.eye(7)[labels], labels >= 0
    dz = (dy * kept)[..., None] * (special.softmax(logits, -1) - onehot)
    y, pull = mg.vjp(op, hidden, kernel, labels)
    close(y, -np.sum(special.log_softmax(logits, -1) * onehot, -1) * kept, 1e-5)
    close(pull(dy)[0], dz @ kernel.T, 1e-5)
    close(pull(dy)[1], np.einsum("abw,abc->wc", hidden, dz), 2e-5)
    bad = numpy(op(hidden, kernel, np.int32([[0, 7, -2], [1, 1, 1]])))
    assert np.isnan(bad).tolist() == [[False, True, True], [False] * 3]


@pytest.mark.parametrize("rows", [3, 1100])
def test_the_default_chunk_for_few_and_many_rows(rows):
    """The 1,100 rows take two whole chunks and a rest. TensorFlow counts them only at run time."""
    hidden, kernel = random(rows, 2), random(2, 2000, seed=1)
    labels = np.random.default_rng(0).integers(0, 2000, rows, "int32")
    logits = np.float64(hidden) @ kernel
    dz = special.softmax(logits, -1) - np.eye(2000)[labels]

    class Head(keras.Layer):
        def call(self, inputs):
            hidden, labels = inputs
            both = mg.value_and_grad(mg.ops.linear_cross_entropy, (0, 1))
            loss, (d_hidden, d_kernel) = both(hidden, tensor(kernel), labels)
            return loss, d_hidden, d_kernel[None]

        def compute_output_shape(self, shapes):
            return shapes[1], shapes[0], (None, *kernel.shape)

    inputs = keras.Input((2,)), keras.Input((), dtype="int32")
    model = keras.Model(inputs, Head()(inputs))
    found = [model((hidden, labels))]
    for jit_compile in {BACKEND != "torch", False}:
        model.compile(jit_compile=jit_compile)
        for count in (1, 2, rows):  # After two sizes, TensorFlow traces for any.
            outputs = model.predict_on_batch((hidden[:count], labels[:count]))
        found.append(outputs)
    for loss, d_hidden, d_kernel in found:
        close(loss, -special.log_softmax(logits, -1)[np.arange(rows), labels], 1e-5)
        close(d_hidden, dz @ kernel.T, 1e-5)
        close(d_kernel[0], hidden.T @ dz, 1e-5)


def test_a_certain_prediction_has_no_loss():
    kernel = random(64, 40)
    hidden = 100 * kernel.T  # Each row leads its other classes by thousands.
    both = mg.value_and_grad(mg.ops.linear_cross_entropy)
    loss, slope = both(hidden, kernel, np.arange(40, dtype="int32"), chunk_size=16)
    close(loss, np.zeros(40))
    close(slope, np.zeros((40, 64)))


def test_extreme_logits():
    loss = mg.ops.linear_cross_entropy.with_options(chunk_size=2)
    one, label = np.float32([[1]]), np.int32([2])
    close(loss(one, np.float32([[-np.inf, -np.inf, 0, 1]]), label), [np.log(1 + np.e)])
    value, slope = mg.value_and_grad(loss, 1)(one, np.float32([[1e8] * 4]), label)
    close(numpy(value).sum(), np.log(4))
    close(slope, [[0.25, 0.25, -0.75, 0.25]])


@keras.saving.register_keras_serializable("tests")
def affine(z, w, b):
    return ops.matmul(z, w) + b


def test_fixed_point_of_a_linear_map(run):
    w, b, dy = random(3, 3) / 4, random(2, 3, seed=1), 1e-9 * random(2, 3, seed=2)
    solve, inverse = mg.ops.fixed_point.with_options(fn=affine), np.linalg.inv(np.eye(3) - w)
    both = mg.value_and_grad(lambda w, b: solve(ops.zeros_like(b), (w, b)) * tensor(dy), (0, 1))
    y, (dw, db) = run(both)(tensor(w), tensor(b))
    close(1e9 * y, 1e9 * dy * (b @ inverse), 1e-5)
    close(1e9 * db, 1e9 * dy @ inverse.T, 1e-5)
    close(1e9 * dw, 1e9 * (b @ inverse).T @ dy @ inverse.T, 1e-5)


@pytest.mark.parametrize(
    ("slope", "start", "forward_works"), [(3, 1, False), (0.99, 1, False), (3, 0, True)]
)
def test_a_fixed_point_that_does_not_converge_is_nan(slope, start, forward_works):
    solve = mg.ops.fixed_point.with_options(fn=lambda z, b: slope * z + b, max_iterations=100)
    y, db = mg.value_and_grad(lambda b: solve(tensor(start), (b,)))(0.0)
    assert np.isnan(numpy(db))
    assert np.isnan(numpy(y)) != forward_works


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
def test_the_three_large_ops_pass_check_op(name, options, args):
    op = getattr(mg.ops, name).with_options(**options)
    is_refused = name == "linear_cross_entropy"
    mg.testing.check_op(op, *args, order=1 if is_refused else 2)
    if is_refused:
        with pytest.raises(NotImplementedError, match=f"{name}' has no second derivative"):
            mg.grad(mg.grad(op))(*args)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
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


def test_rounding_ties_fall_alike_when_compiled():
    x = tensor(np.arange(-100, 100) * 0.1 + 0.05)
    quantize = mg.ops.learned_step_quantize
    close(compiled(quantize, xla=True)(x, tensor(0.1)), numpy(quantize(x, 0.1)))


def test_narrow_labels_and_nan_padding():
    loss = mg.ops.linear_cross_entropy
    close(loss(X[:1], ops.zeros((4, 200)), np.uint8([156]), ignore_class=-100), [np.log(200)])
    padded = np.float32([[1], [np.nan]])
    close(
        mg.grad(loss, 1)(padded, ops.zeros((1, 2)), np.int32([0, -1]), ignore_class=-1),
        [[-0.5, 0.5]],
    )
