"""An ONNX file agrees with NumPy, or its export is refused."""

import contextlib
import importlib

import multigrad as mg
import keras
import numpy as np
import onnxruntime
import pytest
from foreign_cases import wave_model
from keras import ops
from pages import run_page
from sample_host_ops import product
from sample_layers import Affine, Counter, Total
from sample_ops import dense_layer, rounded, tripled_slope
from scipy.special import erf, logsumexp, softmax
from support import BACKEND, GUEST, GUESTS, ROOT, close, numpy
from sweeps import sweep_on

pytestmark = [pytest.mark.extras, pytest.mark.slow]
X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
SERIES = np.random.default_rng(1).normal(size=(5, 3, 2)).astype("float32")
# torch has an exporter for each kind of batch. On JAX, a size is a symbol or a number.
each_batch = pytest.mark.parametrize("rows", [None] if BACKEND == "tensorflow" else [None, 3])


class Apply(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


def model_of(*layers, like=X):
    model = keras.Sequential([keras.Input(like.shape[1:]), *layers])
    model(like[:3])
    return model


@pytest.fixture
def export(tmp_path):
    """Returns the file's function. Whether or not there is a file, no variable may change."""

    def export(model, rows=None):
        path, before = str(tmp_path / "model.onnx"), [numpy(v).copy() for v in model.variables]
        signature = [keras.InputSpec("float32", (rows, *model.input_shape[1:]))]
        try:
            model.export(path, format="onnx", input_signature=signature, verbose=False)
        finally:
            for variable, value in zip(model.variables, before, strict=True):
                np.testing.assert_array_equal(numpy(variable), value)
        session = onnxruntime.InferenceSession(path)
        return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]

    return export


@pytest.fixture
def check(export):
    def check(model, reference, rows=None, x=X):
        serve = export(model, rows)
        for count in [rows] if rows else [1, 2, len(x)]:
            close(serve(x[:count]), reference(x[:count]), 1e-5)
        return serve

    return check


def refused(message, *, when=True, kind=NotImplementedError):
    return pytest.raises(kind, match=message) if when else contextlib.nullcontext()


@each_batch
def test_declared_ops_agree_with_numpy(check, rows):
    first = dense_layer(2, "tanh")
    layers = [first, Apply(lambda x: rounded(3 * x)), mg.random.Dropout(0.5, seed=0)]
    model = model_of(*layers, mg.OpLayer(tripled_slope))
    first.set_weights([w := np.float32(np.arange(8).reshape(4, 2) / 9 - 0.4), np.float32([1, 0])])
    check(model, lambda x: np.round(3 * np.tanh(x @ w + [1, 0])), rows)


@each_batch
@pytest.mark.parametrize("checkpoint", [None, 2])
def test_a_scan(check, rows, checkpoint):
    def halved(x):
        return mg.scan(lambda y, _: (y / 2 + x, None), x, length=3, checkpoint=checkpoint)[0]

    check(model_of(Apply(halved)), lambda x: 15 / 8 * x, rows)


@each_batch
def test_a_while_loop(check, rows):
    def grown(x):
        return mg.while_loop(lambda y: ops.max(ops.abs(y)) < 20, lambda y: 2 * y, x, max_steps=9)

    with refused("number of steps that `multigrad.while_loop` took", when=BACKEND == "torch"):
        check(model_of(Apply(grown)), lambda x: x * 2 ** np.ceil(np.log2(20 / abs(x).max())), rows)


def test_a_view_and_its_baked_model(check):
    model = model_of(keras.layers.Dense(2, "relu"))
    model.set_weights([w := np.float32(np.arange(-3, 5).reshape(4, 2) + 0.25), np.zeros(2)])
    pruned = mg.rewrite(model, weights={"*/kernel": mg.parametrizations.Prune(0.5)})
    view = mg.rewrite(pruned, weights={"*/kernel": mg.parametrizations.Quantize(2)})
    step = 1.001 * 4.25  # Just over the largest entry, at the one positive level.
    baked = np.round(w * (abs(w) > 2) / step) * step
    for each in (view, view.bake()):
        each(X)
        check(each, lambda x: np.maximum(x @ baked, 0))


def test_a_model_with_its_own_step(check):
    class Doubler(mg.Model):
        def train_step(self, data):
            return {}

    inputs = keras.Input((4,))
    model = Doubler(inputs, mg.OpLayer(rounded)(2 * inputs))
    model(X)
    check(model, lambda x: np.round(2 * x))


@each_batch
def test_surrogates_agree_with_numpy(check, rows):
    def each(x):
        results = [
            mg.ops.straight_through(x),
            mg.ops.reverse_gradient(x, 0.5),
            mg.ops.clip_gradient(x, value=1),
            mg.ops.spike(x, threshold=0.25),
            mg.ops.learned_step_quantize(x, 0.25, bits=3),
            mg.ops.block_relu(x, block_size=2),
        ]
        return ops.stack(results)

    def reference(x):
        is_on = np.repeat(x.reshape(-1, 2, 2).max(2) > 0, 2, axis=1)
        return np.stack(
            [np.round(x), x, x, x > 0.25, np.round(np.clip(4 * x, -4, 3)) / 4, x * is_on]
        )

    check(model_of(Apply(each)), reference, rows)


@each_batch
@pytest.mark.parametrize("options", [{}, {"chunk_size": 250}])
@sweep_on("tensorflow", "options1-*")
def test_linear_cross_entropy(check, options, rows):
    """The last column holds the labels. 300 rows take another path than a few."""
    kernel = np.random.default_rng(2).normal(size=(4, 1100)).astype("float32")
    x = np.float32(np.tile(np.c_[X, [3, -1, 1099, 1100, 600]], (60, 1)))

    def loss(x):
        labels = ops.cast(x[:, 4], "int32")
        return mg.ops.linear_cross_entropy(x[:, :4], kernel, labels, ignore_class=-1, **options)

    def reference(x):
        logits, labels = x[:, :4] @ kernel, x[:, 4].astype(int)
        loss = logsumexp(logits, axis=1) - logits[np.arange(len(x)), labels % 1100]
        return np.select([labels == -1, labels == 1100], [0, np.nan], loss)

    check(model_of(Apply(loss), like=x), reference, rows, x)


@each_batch
def test_soft_dtw(check, rows):
    def reference(a):
        r = np.full((4, 3, len(a)), np.inf)
        r[0, 0] = 0
        for i, j in np.ndindex(3, 2):
            sources = np.stack([r[i, j], r[i, j + 1], r[i + 1, j]])
            r[i + 1, j + 1] = ((a[:, i] - 2 * a[:, j]) ** 2).sum(1) - logsumexp(-sources, axis=0)
        return r[-1, -1]

    model = model_of(Apply(lambda a: mg.ops.soft_dtw(a, 2 * a[:, :2])), like=SERIES)
    with refused(
        "soft_dtw' needs.*input_signature", when=BACKEND == "torch" and not rows, kind=ValueError
    ):
        check(model, reference, rows, SERIES)


@each_batch
@pytest.mark.parametrize("solver", ["iterate", "anderson"])
def test_fixed_point(check, solver, rows):
    root = mg.ops.fixed_point.with_options(fn=lambda z, a: (z + a / z) / 2, solver=solver)
    model = model_of(Apply(lambda x: root(ops.ones_like(x), (1 + 50 * x * x,))))
    # A trace holds no loop, and ONNX has no linear solver.
    is_refused = BACKEND == "torch" or solver == "anderson"
    with refused("fixed_point' (branches|can't be exported)", when=is_refused):
        check(model, lambda x: np.sqrt(1 + 50 * x * x), rows)


@pytest.mark.parametrize(
    "solve",
    [
        lambda x: mg.ops.root(x, (x,), fn=lambda z, x: 2 * z - x),
        lambda x: mg.ops.argmin(x, (x,), fn=lambda z, x: ops.sum(z * z - z * x)),
        lambda x: mg.ops.linear_solve(x, fn=lambda z: 2 * z),
    ],
    ids=["root", "argmin", "linear_solve"],
)
def test_a_solver_that_needs_the_linear_one_is_refused(check, solve):
    with refused("multigrad.*' can't be exported", when=True):
        check(model_of(Apply(solve)), lambda x: x / 2, 3)


@pytest.mark.parametrize("rows", [None, 3])
@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap", "vmap_grad"])
def test_a_transform_inside_a_layer(check, transform, rows):
    def energy(x):
        return ops.mean(ops.sin(tripled_slope(x)) * ops.sum(x * x, axis=0))

    def slope(x):
        return (3 * np.cos(x) * (x * x).sum(0) + 2 * x * np.sin(x).sum(0)) / x.size

    function, reference = {
        "grad": (mg.grad(energy), slope),
        "jvp": (
            lambda x: x * mg.jvp(energy, (x,), (x,))[1],
            lambda x: x * (slope(x) * x).sum(),
        ),
        "vmap": (mg.vmap(lambda row: rounded(row) * row[0]), lambda x: np.round(x) * x[:, :1]),
        "vmap_grad": (mg.vmap(mg.grad(energy)), lambda x: np.stack(list(map(slope, x)))),
    }[transform]
    needs_sizes = BACKEND == "torch" or (BACKEND == "tensorflow" and "vmap" not in transform)
    with refused(
        "(derivative|vmap).* can't be exported.* every size", when=needs_sizes and not rows
    ):
        check(model_of(Apply(function)), reference, rows)


@each_batch
def test_rules_hold_after_an_export(export, rows):
    """The op is new and the shapes recur, so whatever the export caches is used again."""

    @mg.op
    def squared(x):
        return x * x

    @squared.backward
    def _(dy, x):
        return dy * ops.cos(x)

    scale = keras.layers.Dense(4, use_bias=False, kernel_initializer="identity")
    model, x = model_of(scale, Apply(squared)), X[:3]
    close(export(model, rows)(x), x * x, 1e-5)
    close(mg.jvp(squared, (x,), (x,))[1], x * np.cos(x), 1e-5)
    close(mg.vmap(mg.grad(lambda row: ops.sum(squared(row))))(x), np.cos(x), 1e-5)
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: ops.sum(y))
    model.train_on_batch(x, x)
    close(scale.kernel, np.eye(4) - x.T @ np.cos(x), 1e-5)


@each_batch
@pytest.mark.parametrize("kind", [Total, Counter])
def test_state_that_advances_is_refused(export, kind, rows):
    model = model_of(kind(name="memory", **({"streams": 4} if kind is Total else {})))
    with refused("'memory' can't advance its state.* ONNX"):
        export(model, rows)


@each_batch
def test_state_that_advances_only_in_training(check, rows):
    model = model_of(Total(streams=5, update="training"), Counter(update="training"))
    model(X, training=True)
    serve = check(model, lambda x: X[: len(x)] + x + 5, rows)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        serve(np.concatenate([X, X]))


@each_batch
@pytest.mark.parametrize("streams", [None, 5])
def test_recurrent_agrees_with_numpy(check, streams, rows):
    cell = Affine(w=0.5, start=1.0, streams=streams, update="training")
    layers = [keras.layers.Masking(), mg.Recurrent(cell)]
    x = SERIES * np.float32([[1, 0, 1], [1, 1, 0], *[[1, 1, 1]] * 3])[..., None]

    def reference(x):
        state, outputs = np.ones_like(x[:, 0]), []
        for step in x.swapaxes(0, 1):
            is_on = step.any(1, keepdims=True)
            state = np.where(is_on, 0.5 * state + step, state)
            outputs.append(state * is_on)
        return np.stack(outputs, 1)

    check(model_of(*layers, like=x), reference, rows, x)


def test_recurrent_over_any_number_of_steps(export):
    model = keras.Sequential([keras.Input((None, 2)), mg.Recurrent(Total())])
    model(SERIES)
    with refused("Recurrent.* number of time steps", when=BACKEND == "torch"):
        close(export(model)(SERIES), SERIES.cumsum(1))


@each_batch
def test_recurrent_with_state_that_advances_is_refused(export, rows):
    model = model_of(mg.Recurrent(Total(streams=4, name="memory")), like=SERIES)
    with refused("'memory' can't advance its state.* ONNX"):
        export(model, rows)


@each_batch
def test_a_draw_is_refused(export, rows):
    class Noisy(keras.Layer):
        def build(self, _):
            self.dropout = mg.random.Dropout(0.5, seed=0, name="noise")

        def call(self, x):
            return self.dropout(x, training=True)

    with refused("'noise' can't draw new numbers.* ONNX"):
        export(model_of(Noisy()), rows)


@each_batch
@pytest.mark.parametrize("draw", [mg.random.normal, mg.random.uniform])
def test_a_draw_from_a_fixed_seed_is_refused(export, draw, rows):
    with refused("multigrad.random` can't be exported"):
        export(model_of(Apply(lambda x: x + draw(ops.shape(x), seed=3))), rows)


def stepping(function):
    class Stepping(mg.StatefulLayer):
        def initial_state(self, _):
            return ops.zeros(())

        def step(self, state, x):
            return function(x), state

    return Stepping(update="training", name="part")


def as_op(function):
    return mg.OpLayer(mg.op(name="part")(lambda x: function(x)))


@each_batch
@pytest.mark.parametrize("make", [as_op, stepping])
def test_a_branch_on_data(check, make, rows):
    layer = make(lambda x: ops.cond(ops.sum(x) > 0, lambda: 2 * x, lambda: -x))
    with refused("'part' branches or loops on its data", when=BACKEND == "torch"):
        check(model_of(layer), lambda x: 2 * x if x.sum() > 0 else -x, rows)


@pytest.mark.parametrize("rows", [None, 3])
@pytest.mark.parametrize("make", [as_op, stepping])
def test_a_branch_on_the_batch_size(check, make, rows):
    def function(x):
        is_many = ops.convert_to_tensor(ops.shape(x)[0]) > 1
        return ops.cond(is_many, lambda: 2 * x, lambda: -x)

    with refused("'part' branches", when=BACKEND == "torch" and not rows):
        check(model_of(make(function)), lambda x: 2 * x if len(x) > 1 else -x, rows)


def test_known_sizes_may_be_python_numbers(check):
    def function(x):
        rows = ops.reshape(x, (ops.shape(x)[0], 2, 2))
        return sum(rows[:, column] for column in range(rows.shape[1])) / int(x.shape[-1])

    check(model_of(as_op(function)), lambda x: (x[:, :2] + x[:, 2:]) / 4)


@pytest.mark.parametrize(
    "read",
    [
        lambda torch, x: len(x),
        lambda torch, x: int(x.reshape(-1, 2).shape[0]),
        lambda torch, x: 1 if x.shape[0] > 1 else 2,
        lambda torch, x: 1 if torch.allclose(x, x * x) else 2,
        lambda torch, x: 1 if x.equal(x * x) else 2,
        lambda torch, x: 1 if torch.is_nonzero(x.sum()) else 2,
    ],
)
def test_torch_code_that_would_freeze_a_value_is_refused(export, read):
    import torch

    frozen = mg.foreign_op("torch", name="part")(lambda x: x * read(torch, x))
    with refused("'part' (branches|can't be exported|reads the values)", kind=RuntimeError):
        export(model_of(mg.OpLayer(frozen)))


def test_a_step_that_the_converter_does_not_know(check):
    with refused("'part' can't be exported.*Erfinv", when=BACKEND == "tensorflow"):
        function = ops.erfinv if BACKEND == "tensorflow" else ops.erf
        check(model_of(stepping(lambda x: function(x / 9))), lambda x: erf(x / 9))


def test_the_gradient_of_linear_cross_entropy(check):
    kernel = np.random.default_rng(2).normal(size=(4, 7)).astype("float32")

    def loss(x):
        return ops.sum(mg.ops.linear_cross_entropy(x, kernel, ops.cast(x[:, 0] > 0, "int32")))

    def reference(x):
        return (softmax(x @ kernel, axis=1) - np.eye(7)[np.int32(x[:, 0] > 0)]) @ kernel.T

    with refused("A derivative.*`torch.export` fails", when=BACKEND == "torch"):
        check(model_of(Apply(mg.grad(loss))), reference, None if BACKEND == "jax" else 3)


@each_batch
def test_a_host_op_is_refused(export, rows):
    with refused("product' can't be exported"):
        export(model_of(Apply(lambda x: product(x, x))), rows)


@each_batch
@pytest.mark.parametrize("engine", GUESTS)
def test_foreign_code_exports_only_at_home(check, engine, rows):
    pytest.importorskip(engine)
    model, x = wave_model(engine), X[:, :2]
    model(x)
    with refused("wave' can't be exported", when=engine != BACKEND):
        check(model, lambda x: np.sin(x * [0.5, 0.25]) + 1, rows, x)


def test_foreign_code_that_branches_on_its_data(check):
    engine = importlib.import_module(BACKEND)

    @mg.foreign_op(GUEST, name="branch")
    def branch(x):
        if BACKEND == "torch":
            return 2 * x if x.sum() > 0 else -x
        cond = engine.lax.cond if BACKEND == "jax" else engine.cond
        return cond(ops.sum(x) > 0, lambda: 2 * x, lambda: -x)

    with refused("'branch' branches", when=BACKEND == "torch"):
        check(model_of(mg.OpLayer(branch)), lambda x: 2 * x if x.sum() > 0 else -x)


@each_batch
def test_a_torch_layer_exports_only_from_torch(check, rows):
    import torch

    linear = torch.nn.Linear(4, 2)
    w, b = (each.detach().numpy().copy() for each in linear.parameters())
    module = torch.nn.Sequential(linear, torch.nn.Dropout(), torch.nn.BatchNorm1d(2, eps=3))
    model = model_of(mg.TorchLayer(module, name="wrapped"))
    with refused("torch layer 'wrapped'", when=BACKEND != "torch", kind=RuntimeError):
        check(model, lambda x: (x @ w.T + b) / 2, rows)


def test_the_manual_s_onnx_blocks_run(tmp_path, monkeypatch):
    """The manual's own tests leave out these blocks, as only `tox -e extras` has onnxruntime."""
    others = [name for name in GUESTS if name != BACKEND]
    run_page(ROOT / "docs" / "export.md", tmp_path, monkeypatch, others)
