import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from sample_ops import declare, dense, rounded_product, tripled_slope, with_custom_gradient
from scipy import special
from support import BACKEND, close, compiled, no_warning, numpy, sgd_step, tensor
from sweeps import sweep_on

X, V = np.float32([1, 2]), np.float32([1, -3])


def tangent_of(f, v=V):
    return lambda x: mg.jvp(f, (x,), (v,))[1]


def with_two_rules():
    op = declare(lambda x: x * 1, lambda dy: 3 * dy, "two rules")
    op.jvp(lambda dx, x: 5 * x * dx)
    return op


def test_the_tangent_is_the_transpose_of_the_backward(run):
    def f(p, count):
        return {"y": rounded_product(p["x"], p["w"]) * ops.cast(count, "float32"), "n": count}

    def push(x, w):
        return mg.jvp(f, ({"x": x, "w": w}, 2), ({"x": V, "w": 0.5}, None))

    y, dy = run(push)(tensor(X), tensor(1.2))
    close(y["y"], [2, 4])
    close(dy["y"], 2 * (1.2 * V + 0.5 * X))
    assert dy["n"] is None
    _, dy, aux = mg.jvp(lambda a, b: (a * b, a), [X, X], [None, V], has_aux=True)
    close(dy, X * V)
    close(aux, X)
    close(mg.jvp(ops.square, (X,), (None,))[1], [0, 0])


def test_a_jvp_rule_serves_forward_mode_alone(run):
    op = with_two_rules()
    close(run(tangent_of(op))(tensor(X)), 5 * X * V)
    close(run(mg.grad(op))(tensor(X)), [3, 3])
    close(run(mg.grad(tangent_of(op)))(tensor(X)), 5 * V)
    # The gradient is 6y, whose tangent is the rule's.
    close(run(tangent_of(mg.grad(lambda x: op(x) ** 2)))(tensor(X)), 30 * X * V)


def test_a_rule_names_what_it_needs_and_may_stand_alone(run):
    op = declare(lambda x, p, *, by=2: mg.save((x * p["w"], ops.argmax(x)), one=x * 0 + 1))

    @op.jvp
    def _(dx, output, one, by, needs):
        assert "x" in needs and set(dx[1]) == {"w"}
        return by * dx[0] * output[0] + dx[1]["w"] + one * dx[0], None

    def f(x):
        return op(x, {"w": 3.0})[0]

    close(run(tangent_of(f))(tensor(X)), 6 * V * X + V)
    close(mg.jacobian(lambda x: f(x)[:1], mode="auto")(X), [[7, 0]])
    with pytest.raises(NotImplementedError, match="has no backward"):
        mg.grad(f)(X)


def test_a_compiled_function_inside_serves_both_modes():
    op = with_two_rules()
    inner = (
        op if BACKEND == "torch" else compiled(lambda x: op(x))
    )  # torch's has no second derivative.
    for _ in range(2):
        close(mg.grad(inner)(tensor(X)), [3, 3])
        close(tangent_of(inner)(tensor(X)), 5 * X * V)


def looped(op):
    return lambda x: ops.scan(lambda z, _: (op(z),) * 2, x, ops.zeros(2))[0]


def test_a_tangent_through_a_loop_is_right_or_refused(run):
    close(run(tangent_of(looped(tripled_slope)))(tensor(X)), 9 * V)
    with_rule = run(tangent_of(looped(with_two_rules())))
    if BACKEND == "tensorflow":
        with pytest.raises(NotImplementedError, match=r"two rules.*traced loop"):
            compiled(with_rule)(tensor(X))
        with_rule = tangent_of(looped(with_two_rules()))
    close(with_rule(tensor(X)), 25 * X * X * V)


def test_a_while_loop_is_right_or_refused():
    def doubled(x):
        return ops.while_loop(lambda x: ops.sum(x) < 10, lambda x: (2 * x,), (x,))[0]

    if BACKEND == "jax":
        with pytest.raises(NotImplementedError, match="while_loop"):
            tangent_of(doubled)(X)
    else:
        close(tangent_of(doubled)(X), 4 * V)


NOT_LINEAR = {
    "clip": lambda dy: ops.clip(dy, -100, 100),
    "sign": lambda dy: ops.sign(dy),
    "offset": lambda dy: dy + 1e-3,
    "guided": lambda dy: ops.relu(dy),
    "normalized": lambda dy: dy / ops.norm(dy),
    "largest": lambda dy: ops.where(ops.abs(dy) == ops.max(ops.abs(dy)), dy, 0),
    "hidden": lambda dy: ops.stop_gradient(dy),
    "on one side": lambda dy, x: ops.where(x < 0, ops.tanh(dy), dy),
    "only in its domain": lambda dy, x: ops.tanh(dy * ops.sum(ops.sqrt(x))),
    "beyond 6": lambda dy, x: ops.where(x > 6, ops.clip(dy, -1, 1), dy),
    "beyond a billion": lambda dy: ops.clip(dy, -1e9, 1e9),
    "slightly": lambda dy: dy + 1e-6 * dy * dy,
    "on NaN": lambda dy: ops.nan_to_num(dy),
    "rounded": lambda dy: ops.cast(ops.cast(dy, "int32"), "float32"),
    "in a branch": lambda dy, x: ops.cond(x[0] > 0, lambda: ops.abs(dy), lambda: dy),
    "late in a loop": lambda dy: ops.fori_loop(0, 2, lambda _, z: z * dy, ops.ones_like(dy)),
    "by another rule": lambda dy: tripled_slope(dy),
}


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_backward_that_is_not_linear_is_refused(name, run):
    op = declare(lambda x: x * 1, NOT_LINEAR[name], name)
    with pytest.raises(NotImplementedError, match=rf"'{name}' has no forward mode.*not linear"):
        run(tangent_of(op, np.ones(8)))(ops.ones(8))
    op.jvp(lambda dx: 7 * dx)
    close(tangent_of(op)(X), 7 * V)


def by_its_slope(f):
    return lambda dy, x: mg.vjp(f, x)[1](dy)[0]


LINEAR = {
    "masked": lambda dy, x: ops.where(x > 0, dy, 0) + ops.where(x > 0, ops.zeros_like(x), dy / x),
    "products": lambda dy, x: ops.einsum("ij,kj->ik", dy, x) - x @ ops.transpose(dy),
    "moved": lambda dy: (
        ops.roll(ops.flip(ops.pad(dy, [(1, 1)] * 2), 0), 1, 1)[1:-1, :3] + ops.tril(dy)
    ),
    "sums": lambda dy: ops.cumsum(dy, 1) + ops.mean(dy, 0) + ops.trace(dy) + ops.diag(ops.diag(dy)),
    "indexed": lambda dy, x: ops.segment_sum(ops.take(dy, [2, 0], 0), tensor([1, 1], "int32"), 3),
    "solved": lambda dy, x: ops.solve(x, dy),
    "spectral": lambda dy: ops.irfft(ops.rfft(dy, 4), 4)[:, 1:],
    "in a branch": lambda dy, x: ops.cond(x[0, 0] > 0, lambda: 2 * dy, lambda: -dy),
    "in a loop": lambda dy, x: ops.scan(lambda z, row: (z * row + dy,) * 2, 0 * x, x)[0],
    "a pullback of a resize": by_its_slope(
        lambda x: ops.image.resize(x[..., None], (3, 7))[:, :3, 0]
    ),
    "a pullback": by_its_slope(lambda x: ops.softmax(ops.gelu(x) @ tripled_slope(x))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_backward_is_transposed(name):
    x, v, dy = map(tensor, np.random.default_rng(0).normal(size=(3, 3, 3)))
    op = declare(lambda x: x * 1, LINEAR[name], name)
    if BACKEND == "mlx" and name in ("solved", "a pullback"):  # It can't list an LU or an inner op.
        with pytest.raises(mg.Refusal, match=r"can't be shown to be.*`linear=True`"):
            tangent_of(op, v)(x)
        (op := mg.op(lambda x: x * 1, linear=True)).backward(LINEAR[name])
    close(ops.sum(dy * tangent_of(op, v)(x)), numpy(ops.sum(mg.vjp(op, x)[1](dy)[0] * v)), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_backward_is_read_once_and_the_forward_never(dtype):
    seen = []
    op = declare(
        lambda x: seen.append("forward") or ops.sqrt(x),
        lambda dy, output: seen.append("backward") or dy / output,
    )
    for _ in range(3):
        close(tangent_of(op)(tensor([1, 4], dtype)), [1, -1.5])
    # On MLX each of the two pulls runs its function again.
    runs = (9, 6 + 1) if BACKEND == "mlx" else (3, 3 + 1)
    assert (seen.count("forward"), seen.count("backward")) == runs
    x, w, b = (ops.ones(shape, dtype) for shape in [(2, 3), (3, 2), (2,)])
    close(mg.jvp(dense, (x, w, b), (x, None, None))[1], np.full((2, 2), 3))


def test_a_forward_may_call_the_host():
    seen = []
    host = mg.host_op("(n)->(n)")(lambda x: seen.append(x.tolist()) or x)
    with no_warning():
        close(tangent_of(declare(lambda x: host(x), lambda dy: 3 * dy))(X), 3 * V)
    assert seen == [[1, 2]]


def test_a_backward_that_is_declared_linear_is_believed(run):
    flip = mg.op(lambda x: ops.flip(x, 0), linear=True)
    flip.backward(lambda dy: flip(dy))
    close(run(tangent_of(flip))(tensor(X)), V[::-1])


def test_a_branch_in_python_is_right_or_refused():
    def backward(dy, x):
        return ops.clip(dy, -1, 1) if x[0] > 6 else 2 * dy

    functions = [declare(lambda x: x * 1, backward), with_custom_gradient(backward)]
    for f in functions[: 1 if BACKEND == "jax" else 2]:  # JAX's own takes no such branch at all.
        try:  # Only an engine that records on real values can follow the branch.
            close(tangent_of(f)(X), 2 * V)
        except NotImplementedError as error:
            assert BACKEND != "torch" and "reads a tensor in Python" in str(error)
        with pytest.raises(NotImplementedError, match="has no forward mode"):
            tangent_of(f)(X + 6)


def test_a_jvp_rule_that_is_not_linear_is_refused(run):
    op = declare(lambda x: x * 1, lambda dy: dy)
    op.jvp(lambda dx: ops.clip(dx, -1, 1))
    with pytest.raises(NotImplementedError, match="jvp rule is not linear in dx"):
        run(tangent_of(op))(tensor(X))


def test_a_custom_gradient_of_keras_s_must_be_linear_too(run):
    close(run(tangent_of(with_custom_gradient(lambda dy, x: dy * x)))(tensor(X)), X * V)
    clipping = with_custom_gradient(lambda dy, x: ops.clip(dy, -1, 1))
    for f in (clipping, looped(clipping)):
        with pytest.raises(NotImplementedError, match=r"custom gradient of 'passed'.*linear in dy"):
            run(tangent_of(f))(tensor(X))


def test_a_custom_gradient_of_keras_s_has_a_second_derivative(run):
    @ops.custom_gradient
    def exp(x):
        y = ops.exp(x)
        return y, lambda *args, upstream=None: y * (args[0] if upstream is None else upstream)

    close(run(mg.grad(mg.grad(exp)))(tensor(X)), np.exp(X))


@sweep_on("jax", "eager")
def test_ready_made_ops_know_their_forward_mode(run):
    x = tensor(X)
    close(run(tangent_of(mg.ops.reverse_gradient))(x), -V)
    close(run(tangent_of(mg.ops.spike))(x - 0.5), V / 2)
    with pytest.raises(NotImplementedError, match="clip_gradient' has no forward mode"):
        run(tangent_of(mg.ops.clip_gradient.with_options(value=1.0)))(x)

    def root(a):
        return mg.ops.fixed_point(ops.ones(2), (a,), fn=lambda z, a: (z + a / z) / 2)

    close(tangent_of(root)(x), V / 2 / np.sqrt(X), 1e-5)


@pytest.mark.slow
def test_the_tangent_of_linear_cross_entropy(run):
    random = np.random.default_rng(0)
    (h, dh), (k, dk) = random.normal(size=(2, 4, 3)), random.normal(size=(2, 3, 5))
    labels = np.int32([0, 4, 2, -1])

    def push(h, k):
        loss = mg.ops.linear_cross_entropy.with_options(chunk_size=2, ignore_class=-1)
        return mg.jvp(lambda h, k: loss(h, k, labels), (h, k), (dh, dk))[1]

    wanted = np.sum((special.softmax(h @ k, 1) - np.eye(5)[labels]) * (dh @ k + h @ dk), 1)
    close(run(push)(tensor(h), tensor(k)), wanted * (labels >= 0), 1e-5)


@pytest.mark.parametrize("vectorized", [False, True])
def test_host_ops_take_a_rule_in_numpy(run, vectorized):
    @mg.host_op("(n),()->(n),()", vectorized=vectorized)
    def scaled(x, w):
        return mg.save((x * w, x.sum(-1)), seven=7)

    def push(x):
        return mg.jvp(scaled, (x, 2.0), (x, 1.0))[1]

    scaled.backward(lambda dy: (dy[0], None))
    x = tensor([[1, 2], [3, 4]])
    with pytest.raises(NotImplementedError, match=r"scaled' has no forward mode.*`jvp`"):
        push(x)
    scaled.jvp(lambda dx, w, seven: (seven * dx[0] * w + dx[1], None))
    first, second = run(push)(x)
    close(first, 14 * numpy(x) + 1)
    close(second, [0, 0])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        mg.grad(lambda x: push(x)[0])(x)
    scaled.jvp(lambda dx: (dx[0][..., :1], None))
    with pytest.raises(ValueError, match=r"jvp rule of host op.*returned shape"):
        push(x)


@pytest.mark.parametrize(("method", "calls_per_row"), [("central", 5), ("forward", 3)])
def test_finite_differences_follow_the_tangent(run, method, calls_per_row):
    calls = []

    @mg.host_op("(n)->()", gradient=mg.FiniteDifference(method))
    def energy(x):
        calls.append(1)
        return np.sum(np.sin(x))

    x = np.random.default_rng(0).uniform(0.1, 1, size=(3, 20))
    v = x[::-1] * [[1e-12], [0], [1e9]]
    y, dy = run(lambda x: mg.jvp(energy, (x,), (v,)))(tensor(x))
    np.testing.assert_allclose(numpy(dy), np.sum(np.cos(x) * v, 1), rtol=2e-3)
    assert numpy(y).shape == (3,) and len(calls) <= 3 * calls_per_row


def test_a_small_entry_of_a_tangent_is_not_lost_in_rounding():
    steep = mg.host_op("(2)->()", gradient=mg.FiniteDifference())(lambda x: 1e5 * (x[0] - 1) + x[1])
    close(tangent_of(steep, np.float32([1e-5, 1]))(np.float32([1, 0])), 2, 1e-3)


@pytest.mark.slow
def test_transforms_inside_a_backward_s_own_vjp():
    def solved(fn):
        return lambda p: mg.ops.fixed_point(0 * p, (p,), fn=fn)  # 1/(1 − p)

    p = np.float32([0.5, 0.2])
    close(mg.grad(solved(mg.vmap(lambda z, p: p * z + 1)))(p), (1 - p) ** -2, 1e-4)
    close(mg.grad(tangent_of(solved(lambda z, p: p * z + 1)))(p), 2 * V * (1 - p) ** -3, 1e-4)


def test_the_tangent_of_soft_dtw():
    a, b, da = np.random.default_rng(0).normal(size=(3, 2, 3, 1)).astype("float32")
    above, below = (numpy(mg.ops.soft_dtw(a + side * da, b)) for side in (1e-2, -1e-2))
    push = tangent_of(lambda a: mg.ops.soft_dtw(a, b), da)
    close(compiled(push, xla=True)(tensor(a)), (above - below) / 2e-2, 1e-3)


def attention(x):
    return ops.dot_product_attention(x, x, x)


KERAS_PARTS = {
    "conv": lambda: keras.Sequential([layers.Conv2D(2, 2), layers.DepthwiseConv2D(2)]),
    "pools": lambda: keras.Sequential([layers.MaxPool2D(), layers.AveragePooling2D(2)]),
    "norms": lambda: keras.Sequential([layers.LayerNormalization(), layers.GroupNormalization(2)]),
    "lstm": lambda: keras.Sequential([layers.Reshape((4, 8)), layers.LSTM(2, use_cudnn=False)]),
    "attention": lambda: attention,
    "bilinear": lambda: layers.UpSampling2D(interpolation="bilinear"),
    "nearest": lambda: layers.Resizing(6, 6, "nearest"),
    "bicubic": lambda: layers.Resizing(6, 6, "bicubic"),
    "gathers": lambda: lambda x: ops.take(ops.sort(ops.cumsum(x, 1), 2), [1, 1], axis=1),
    "activations": lambda: lambda x: ops.gelu(ops.elu(x)) + ops.softmax(x) * ops.softplus(x),
    "remat": lambda: keras.remat(ops.sin),
}


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("name", KERAS_PARTS)
def test_keras_s_own_parts_match_differences_or_are_refused(name):
    x, v = np.random.default_rng(0).normal(size=(2, 1, 4, 4, 2)).astype("float32")
    part = KERAS_PARTS[name]()
    wanted = (numpy(part(tensor(x + 2e-3 * v))) - numpy(part(tensor(x - 2e-3 * v)))) / 4e-3
    close(tangent_of(part, v)(x), wanted, 1e-2)


if BACKEND == "torch":

    def test_a_backward_for_one_use_is_refused():
        import torch

        class Once(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(
                torch.autograd.function.once_differentiable(lambda _, dy: 2 * dy)
            )

        with pytest.raises(
            NotImplementedError, match=r"'Once' has no forward mode.*hides its slope"
        ):
            tangent_of(Once.apply)(X)


def test_state_moves_once():
    norm = layers.BatchNormalization(momentum=0.5)
    norm.build((None, 1))
    mg.jvp(lambda x: norm(x, training=True), (X[:, None],), (V[:, None],))
    close(norm.moving_mean, [0.75])


class Pushed(keras.Layer):
    def __init__(self, op):
        super().__init__()
        self.op, self.w = op, self.add_weight((), keras.initializers.Constant(0.5))

    def call(self, x):
        return mg.jvp(lambda x: self.op(self.w * x), (x,), (ops.ones_like(x),))[1]


def test_in_a_layer_with_an_open_batch(jit):
    model = keras.Sequential([keras.Input((1,)), Pushed(with_two_rules())])  # 5w²x
    x = np.float32([[1], [2], [4]])
    close(model.predict(x, batch_size=2, verbose=0), 1.25 * x)
    close(sgd_step(model, x, jit_compile=jit)[0], 35, 1e-5)


def returning(tangent):
    op = declare(lambda x: x * 1)
    op.jvp(lambda dx: tangent(dx))
    return tangent_of(op)(X)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.jvp(ops.sin, X, V), "`primals` must be a tuple"),
        (lambda: mg.jvp(ops.sin, (X,), V), "`tangents` must be a tuple"),
        (lambda: mg.jvp(ops.add, (X, X), (V,)), "must be shaped like `primals`"),
        (lambda: mg.jvp(ops.add, (X, X), (V, V[:1])), r"tangents\[1\] has shape \(1,\)"),
        (lambda: mg.jvp(ops.sin, (1,), (1,)), r"tangents\[0\] must be None"),
        (lambda: mg.jvp(ops.sin, (1.0,), (1j,)), "is complex, but"),
        (lambda: returning(lambda dx: dx[:1]), "jvp rule of op 'sample' returned"),
        (lambda: returning(lambda dx: (dx, dx)), "shaped like the output"),
        (lambda: declare(lambda x: x).jvp(lambda x, dx: x), "Put `dx` first"),
        (lambda: mg.op(lambda x: x, linear="yes"), "`linear`"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_the_checks_catch_a_wrong_jvp_rule():
    op = declare(lambda x: x * x, lambda dy, x: 2 * dy * x)
    op.jvp(lambda dx, x: 2 * dx * x)
    mg.testing.check_op(op, X)
    op.jvp(lambda dx, x: 2.02 * dx * x)
    for check in (mg.gradcheck, mg.testing.check_op):
        with pytest.raises(AssertionError, match=r"The jvp of .* is wrong for 'x'"):
            check(op, X)
