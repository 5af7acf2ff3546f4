"""`rewrite`: what a view computes, how it trains, and what it leaves alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import multigrad as mg
import keras
import numpy as np
import pytest
from inner_models import (
    B1,
    HIDDEN,
    KINDS,
    OUTPUT,
    W1,
    W2,
    Apply,
    Gain,
    X,
    doubled,
    network,
    scaling,
)
from keras import layers, ops
from scipy.special import expit
from support import BACKEND, HAS_REMAT, close, compiled, numpy, reloaded, sgd_step, tensor
from sweeps import sweep_on

ONE = np.ones((1, 1), "float32")
rounded = mg.ops.straight_through


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_takes_all_three_changes(kind):
    model, *_ = network(kind)
    view = mg.rewrite(
        model,
        weights={"*/kernel": rounded},
        outputs={"first": doubled},
        activations={"relu": ops.abs},
    )
    inner = X @ np.round(W1) + B1
    for run in (view, mg.jit(view)):
        close(run(X), 2 * abs(inner) @ np.round(W2), 1e-5)
    by_inner = 2 * np.sign(inner) * np.round(W2).sum(1)
    wanted = X.T @ by_inner, by_inner.sum(0), 2 * abs(inner).T @ np.ones((3, 2))
    close(model(X), OUTPUT, 1e-5)
    for found, slope in zip(sgd_step(view, X), wanted, strict=True):
        close(found, slope, 1e-5)
    close(model.weights[0], W1 - wanted[0], 1e-5)


def test_a_view_trains_under_the_engine_s_compiler(jit):
    view = mg.rewrite(scaling(1.7), weights={"kernel": ops.square})
    close(sgd_step(view, ONE, jit_compile=jit)[0], [[3.4]])


def test_each_kind_of_key():
    model, first, second = network("nested")
    kernels = np.maximum(X @ (2 * W1) + B1, 0) @ (2 * W2)
    for key, wanted in [
        (second.kernel, 2 * OUTPUT),
        (second, 2 * OUTPUT),
        ("second/kernel", 2 * OUTPUT),
        (f"{model.name}/block/*", 2 * OUTPUT),
        ("block/first/*", 2 * OUTPUT),
        (first.kernel.path, kernels / 2),
        (model.get_layer("block"), kernels / 2),
        (layers.Dense, kernels),
        ((first, "*nd/k*"), kernels),
        (lambda weight: weight.ndim == 2, kernels),
    ]:
        close(mg.rewrite(model, weights=[(key, doubled)])(X), wanted, 1e-5)
    for key, factor in [
        (layers.Dense, 4),
        ("block", 2),
        ("*", 8),
        (model, 2),
        (lambda x: x is first, 2),
    ]:
        close(mg.rewrite(model, outputs={key: doubled})(X), factor * OUTPUT, 1e-5)


def lstm_in_numpy(x, kernel, recurrent, squash=np.tanh, after=lambda h: h):
    h = c = np.zeros((len(x), 1))
    for step in x.transpose(1, 0, 2):
        i, f, g, o = np.split(step @ kernel + h @ recurrent, 4, 1)
        c = expit(f) * c + expit(i) * squash(g)
        h = expit(o) * squash(c)
    return after(h)


@sweep_on("jax")
def test_an_rnn_reads_a_weight_that_is_computed_once():
    calls, both = [], layers.Bidirectional(layers.LSTM(1, use_bias=False))
    both(x := X[None])
    weights = [numpy(each) for each in both.weights]

    def wanted(scale=1, **options):
        forward = lstm_in_numpy(x, *(scale * w for w in weights[:2]), **options)
        return np.hstack(
            [forward, lstm_in_numpy(x[:, ::-1], *(scale * w for w in weights[2:]), **options)]
        )

    view = mg.rewrite(both, weights={layers.LSTM: lambda w: calls.append(0) or 2 * w})
    calls.clear()
    close(view(x), wanted(2), 1e-5)
    assert len(calls) == 4
    close(mg.rewrite(both, activations={"tanh": ops.sin})(x), wanted(squash=np.sin), 1e-5)
    for key, function in [(layers.LSTM, doubled), (layers.LSTMCell, lambda y: (2 * y[0], y[1]))]:
        close(mg.rewrite(both, outputs={key: function})(x), wanted(after=doubled), 1e-5)


def test_a_layer_in_time_distributed_and_a_shared_one_are_rewritten_in_each_run():
    shared = scaling(3)
    x = keras.Input((2, 1))
    model = keras.Model(x, shared(layers.TimeDistributed(shared)(x)))
    close(mg.rewrite(model, outputs={shared: lambda y: y + 1})(np.ones((1, 2, 1))), [[[13], [13]]])


@sweep_on("jax")
def test_attention_with_masks_is_the_model_with_those_weights():
    def transformer():
        x = layers.Embedding(4, 2, mask_zero=True)(tokens := keras.Input((3,), dtype="int32"))
        return keras.Model(
            tokens, layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 2)(x, x))
        )

    model, by_hand, tokens = transformer(), transformer(), np.int32([[1, 2, 0], [3, 0, 0]])
    by_hand.set_weights([numpy(w) * (1 if w.name == "bias" else 20) for w in model.weights])
    view = mg.rewrite(model, weights={model: lambda w: 20 * w}, outputs={"*": lambda y: y * 1})
    close(view(tokens), numpy(by_hand(tokens)), 1e-5)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_weight_is_rewritten_before_it_is_cast(policy):
    keras.config.set_dtype_policy(policy)
    exact = scaling(1, dtype="float32")
    model = keras.Sequential([keras.Input((1,)), scaling(1), exact])
    view = mg.rewrite(model, weights={"*/kernel": lambda w: (w + 1e-4 - 1) * 1e4 + 1e-3})
    keras.config.set_dtype_policy("float32")
    factor = (np.float32(1) + np.float32(1e-4) - 1) * 1e4 + 1e-3
    close(
        view(ONE), [[factor * numpy(ops.cast(tensor(factor), policy[6:])).astype("float32")]], 2e-4
    )
    view.compile("sgd", "mse")
    is_scaled = isinstance(view.optimizer, keras.optimizers.LossScaleOptimizer)
    assert is_scaled == (policy == "mixed_float16")


def test_statistics_losses_and_metrics_pass_through_a_view():
    class Counting(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = scaling(
                1, activity_regularizer=keras.regularizers.L2(1), kernel_regularizer="l1"
            )
            self.norm, self.mean = (
                layers.BatchNormalization(momentum=0.5),
                keras.metrics.Mean("mean"),
            )

        def call(self, x):
            return 0 * self.norm(self.dense(x))

    (model := Counting())(ONE)
    view = mg.rewrite(model, weights={"*/kernel": doubled})
    view.compile(keras.optimizers.SGD(0.125), "mse")
    history = view.fit(ONE, 0 * ONE, verbose=0).history
    close(history["loss"][0], 4 + 0.01)
    assert "mean" in history
    close(model.norm.moving_mean, [1])
    close(model.dense.kernel, [[1 - 8.01 / 8]])


def test_inputs_and_losses_may_be_named():
    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    model = keras.Model({"a": a, "b": b}, [scaling(1, name="p")(a), scaling(2, name="q")(b)])
    view = mg.rewrite(model, weights={"q/*": doubled})
    view.compile(loss={"p": "mae", "q": "mse"})
    close(view.evaluate({"a": ONE, "b": ONE}, {"p": 0 * ONE, "q": 0 * ONE}, verbose=0)[0], 1 + 16)
    assert view.get_layer("q") is model.get_layer("q")


@pytest.mark.parametrize("kind", ["functional", "subclassed"])
def test_each_match_gets_a_layer_of_its_own_which_trains_and_is_saved(kind, tmp_path):
    model, *_ = network(kind)
    view = mg.rewrite(model, weights={"second/*": Gain()}, outputs={layers.Dense: Gain()})
    if kind == "subclassed":
        view(X)
    view.original.trainable = False
    for _ in range(
        2
    ):  # On torch, the second step shows whether the first one's gradients were cleared.
        for part in view.parts:
            part.gain.assign(np.ones(part.gain.shape))
        wanted = OUTPUT.sum(0), HIDDEN.sum(0) * W2.sum(1), OUTPUT.sum(0)
        for found, slope in zip(sgd_step(view, X), wanted, strict=True):
            close(found, slope, 1e-5)
    view.compile("sgd", "mse")
    close(reloaded(view, tmp_path)(X), numpy(view(X)))


def test_a_part_comes_after_the_layer_s_mask_and_its_activity_loss():
    embedding = layers.Embedding(
        3, 1, mask_zero=True, activity_regularizer=keras.regularizers.L1(1.0)
    )
    embedding.build()
    embedding.set_weights([np.float32([[9], [1], [2]])])
    view = mg.rewrite(embedding, outputs={embedding: layers.GlobalAveragePooling1D()})
    close(view(np.int32([[1, 2, 0]])), [[1.5]])
    close(view.losses[0], 12)


@pytest.mark.parametrize("kind", ["layer", "lambda"])
def test_a_part_follows_the_view_s_training_in_a_frozen_base(kind):
    class Switch(keras.Layer):
        def call(self, x, training=False):
            return 2 * x if training else x

    first, after = scaling(1), Switch()
    base = Apply(lambda x, first, after: after(first(x)), first, after)
    (model := Apply(lambda x, base: base(x, training=False), base))(ONE)
    switch = layers.Lambda(lambda x, training=False: 2 * x if training else x)
    view = mg.rewrite(model, outputs={first: Switch() if kind == "layer" else switch})
    for call in (view, view.call):
        close(call(ONE, training=True), 2 * ONE)
        close(call(ONE), ONE)


def test_copies_of_a_seeded_layer_draw_apart():
    model = keras.Sequential([keras.Input((4000,)), layers.Identity(), layers.Identity()])
    view = mg.rewrite(model, outputs={layers.Identity: layers.Dropout(0.5, seed=1)})
    close(np.mean(numpy(view(np.ones((1, 4000)), training=True)) == 0), 0.75, 0.03)


def test_a_part_may_not_draw_inside_a_cell_and_the_weights_survive():
    model = keras.Sequential([keras.Input((3, 2)), layers.SimpleRNN(1)])
    before = numpy(model(X[None]))
    view = mg.rewrite(model, activations={"tanh": layers.Dropout(0.5, seed=0)})
    view.compile("sgd", "mse")
    with pytest.raises(Exception, match=r"`Dropout` for 'tanh'.* an RNN cell"):
        view.fit(X[None], ONE, verbose=0)
    close(model(X[None]), before)


def test_a_shared_layer_is_matched_under_each_of_its_paths_and_rewritten_once():
    shared = scaling(1)
    a, b = (keras.Sequential([shared], name=name) for name in "ab")
    model = keras.Sequential([keras.Input((1,)), a, b])
    for key in (a, b, "b/*/kernel", "*"):
        close(mg.rewrite(model, weights={key: doubled})(ONE), [[4]])


@sweep_on("jax")
def test_weights_that_keras_has_quantized_are_refused():
    model = keras.Sequential([keras.Input((1,)), dense := scaling(3)])
    (view := mg.rewrite(model, weights={dense: doubled}))(ONE)
    dense.quantize("int8")
    with pytest.raises(ValueError, match="no longer has"):
        view(ONE)
    with pytest.raises(TypeError, match="integer codes"):
        mg.rewrite(model, weights={"*/kernel": doubled})


def test_a_statistic_that_its_layer_has_cached_is_refused():
    (scaler := layers.Normalization()).adapt(np.float32([[-1], [3]]))
    model = keras.Sequential([keras.Input((1,)), scaler, scaling(3)])
    with pytest.raises(ValueError, match=r"never reads its match '.*/mean'"):
        mg.rewrite(model, weights={("*/mean", "*/kernel"): doubled})(ONE)


def test_a_later_rewrite_acts_on_the_results_of_an_earlier_one(tmp_path):
    model = keras.Sequential([keras.Input((1,)), scaling(3, activation="relu", name="dense")])
    first = mg.rewrite(
        model,
        weights={"*": ops.square},
        outputs={"dense": ops.sqrt},
        activations={"relu": ops.sigmoid},
    )
    second = mg.rewrite(
        first, weights={"*": doubled}, outputs={"dense": doubled}, activations={"sigmoid": ops.abs}
    )
    for view in (
        second,
        reloaded(second, tmp_path),
        reloaded(reloaded(second, tmp_path), tmp_path),
    ):
        close(view(ONE), [[2 * 18**0.5]])
    close(first(ONE), [[expit(9) ** 0.5]])
    close(second.bake(weights_only=True)(ONE), [[18]])
    with pytest.raises(ValueError, match="weights_only=True"):
        second.bake()


def test_a_view_is_a_layer_of_other_models_and_goes_under_transforms():
    layer = scaling(3, activation="relu")
    view = mg.rewrite(layer, weights={"kernel": ops.square}, outputs={layer: doubled})
    both = keras.Model(x := keras.Input((1,)), view(x) + layer(x))
    close(both.predict(ONE, verbose=0), [[21]])
    looped = lambda x: mg.scan(lambda y, _: (view(y), None), x, length=2)[0]  # noqa: E731
    for function, slope in [
        (mg.checkpoint(view), 12),
        (mg.vmap(lambda x: view(x[None])), 12),
        (looped, 432),
    ]:
        close(mg.grad(function, wrt=layer.kernel)(tensor(ONE)), [[slope]])
    close(mg.hessian(lambda: ops.sum(view(ONE)), wrt=layer.kernel)(), [[[[4]]]])
    close(mg.lift(view, ONE)[0]([2 * ONE], ONE), [[8]])
    close(mg.capture(view, mg.output_of(layer))(ONE)[1], [[18]])


def test_a_checkpoint_inside_the_model_is_rewritten_both_times():
    layer = scaling(3, activation="relu")
    model = Apply(lambda x, layer: mg.checkpoint(layer)(x), layer)
    model(ONE)
    view = mg.rewrite(
        model,
        weights={layer: ops.square},
        outputs={layer: ops.square},
        activations={"relu": doubled},
    )
    close(sgd_step(view, ONE)[0], [[16 * 27]])


@pytest.mark.parametrize("kind", ["weights", "outputs", "activations"])
@pytest.mark.parametrize("inner", [lambda f: f, mg.checkpoint], ids=["plain", "checkpoint"])
def test_remat_inside_the_model_is_right_or_refused(kind, inner):
    layer = scaling(3, activation="relu")
    model = Apply(lambda x, layer: keras.remat(lambda x: inner(layer)(x))(x), layer)
    model(ONE)
    view = mg.rewrite(model, **{kind: {"relu" if kind == "activations" else layer: ops.square}})
    if BACKEND == "jax" or not HAS_REMAT:
        return close(sgd_step(view, ONE)[0], [[6]])
    with pytest.raises(Exception, match=r"inside `keras\.remat`"):
        sgd_step(view, ONE)


def test_a_layer_inside_an_op_can_only_have_its_weights_rewritten():
    layer = scaling(0.25)
    model = Apply(lambda x, f: mg.ops.fixed_point(0 * x, (x,), fn=lambda z, x: f(z) + x), layer)
    model(ONE)
    close(sgd_step(mg.rewrite(model, weights={layer: doubled}), ONE)[0], [[8]], 1e-3)
    with pytest.raises(Exception, match="runs inside an op"):
        mg.rewrite(model, outputs={layer: doubled})(ONE)


def test_compiled_code_in_the_original_neither_misses_nor_keeps_a_change():
    for inner in (mg.jit(lambda x: ops.relu(x)), compiled(lambda x: ops.relu(x))):
        model = Apply(lambda x, inner=inner: inner(x))
        for function, wanted in [(ops.abs, 2), (None, 0), (ops.square, 4), (None, 0)]:
            run = model if function is None else mg.rewrite(model, activations={"relu": function})
            close(run(tensor([-2])), [wanted])


def test_the_original_is_unchanged_while_a_view_runs_on_another_thread_and_after_it_fails():
    model, first, _ = network()
    attributes = [set(vars(each)) for each in (model(X), model, first)[1:]]
    inside, done = threading.Event(), threading.Event()

    def wait(y):
        inside.set()
        assert done.wait(60)
        raise ZeroDivisionError

    changes = {
        "weights": {"*": doubled},
        "outputs": {first: wait},
        "activations": {"relu": ops.abs},
    }
    view = mg.rewrite(model, **changes)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(view, X)
        assert inside.wait(60)
        meanwhile = model(X)
        done.set()
    assert isinstance(running.exception(), ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        view(X)
    for output in (meanwhile, model(X)):
        close(output, OUTPUT, 1e-5)
    assert attributes == [set(vars(each)) for each in (model, first)]


@pytest.mark.parametrize("method", ["predict", "evaluate"])
def test_the_original_runs_on_another_thread_between_a_view_s_batches(method):
    model, seen = network()[0], []

    def look(batch, logs):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: numpy(model(X))).result())

    view = mg.rewrite(model, weights={"*": doubled})
    view.compile(loss="mse")
    callback = keras.callbacks.LambdaCallback(on_predict_batch_end=look, on_test_batch_end=look)
    data = [X] if method == "predict" else [X, X]
    getattr(view, method)(*data, batch_size=1, callbacks=[callback], verbose=0)
    close(np.stack(seen), [OUTPUT] * 3, 1e-5)


def test_a_layer_that_runs_only_in_training_can_be_rewritten():
    class Noisy(keras.Model):
        def __init__(self):
            super().__init__()
            self.extra, self.idle = scaling(1), scaling(1, name="idle")

        def call(self, x, training=False):
            return self.extra(x) if training else x

    (model := Noisy())(ONE)
    view = mg.rewrite(model, outputs={model.extra: Gain()}, weights={model.extra: doubled})
    close(view.predict(ONE, verbose=0), ONE)
    close(view(ONE, training=True), 2 * ONE)
    close(mg.rewrite(model, weights={model.extra: doubled}).predict(ONE, verbose=0), ONE)
    for kind, message in [
        ("outputs", "no layer that it matches ever ran"),
        ("weights", "never reads"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*idle"):
            mg.rewrite(model, **{kind: {model.idle: doubled}})(ONE)


def test_mistakes_in_a_rewrite_are_named():
    model, first, _ = network("nested")
    for error, message, arguments in [
        (
            ValueError,
            "matches nothing.*block/first/kernel, block/first/bias",
            {"weights": {"*/gamma": doubled}},
        ),
        (
            ValueError,
            "`ReLU`, which matches nothing.*block, block/first",
            {"outputs": {layers.ReLU: doubled}},
        ),
        (
            ValueError,
            "both '.*/kernel' and `Dense`",
            {"weights": {"*/kernel": doubled, layers.Dense: doubled}},
        ),
        (
            ValueError,
            "both 'swish' and 'silu'",
            {"activations": {"swish": doubled, "silu": doubled}},
        ),
        (ValueError, "takes only celu", {"activations": {"ReLU": doubled}}),
        (ValueError, "never calls 'tanh'.* are: relu", {"activations": {"tanh": doubled}}),
        (ValueError, r"of shape \(2, 3\), into .*<tensor \(\)>", {"weights": {first: ops.sum}}),
        (ValueError, "nothing to change", {}),
        (TypeError, "as a key", {"outputs": {0: doubled}}),
        (TypeError, "instance of a layer", {"weights": {first: mg.parametrizations.WeightNorm}}),
        (TypeError, "only for `weights`", {"outputs": {first: mg.parametrizations.Prune(0.5)}}),
        (TypeError, "one copy would serve", {"activations": {"relu": layers.PReLU()}}),
        (TypeError, "returned None", {"outputs": {first: lambda y: None}}),
        (TypeError, "list of pairs", {"weights": doubled}),
    ]:
        with pytest.raises(error, match=message):
            mg.rewrite(model, **arguments)(X)
    with pytest.raises(ValueError, match="not built"):
        mg.rewrite(layers.Dense(1), weights={"*": doubled})
    close(model(X), OUTPUT, 1e-5)


def test_a_weight_that_its_layer_assigns_is_refused_and_kept():
    norm = layers.BatchNormalization()
    norm.build((None, 1))
    with pytest.raises(Exception, match="'moving_mean', but its layer assigns"):
        mg.rewrite(norm, weights={"*_mean": doubled})(ONE, training=True)
    close(norm.moving_mean, [0])


def test_a_view_refuses_to_ignore_an_own_step():
    class Own(mg.Model):
        def train_step(self, data):
            return {}

    view = mg.rewrite(Own(x := keras.Input((1,)), scaling(1)(x)), weights={"*": doubled})
    view.compile("sgd", "mse")
    with pytest.raises(mg.Refusal, match="`train_step` of its own"):
        view.fit(ONE, ONE, verbose=0)
    close(view.predict(ONE, verbose=0), [[2]])


def test_a_view_refuses_to_ignore_an_own_loss_or_prediction():
    class Own(mg.Model):
        def compute_loss(self, *args, **kwargs):
            return 1 + super().compute_loss(*args, **kwargs)

        def predict_step(self, data):
            return 1 + self(data)

    view = mg.rewrite(Own(x := keras.Input((1,)), scaling(1)(x)), weights={"*": doubled})
    view.compile("sgd", "mse")
    with pytest.raises(mg.Refusal, match="`compute_loss` of its own"):
        view.evaluate(ONE, ONE, verbose=0)
    with pytest.raises(mg.Refusal, match="`predict_step` of its own"):
        view.predict(ONE, verbose=0)
