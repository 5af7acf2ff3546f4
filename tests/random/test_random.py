import gc

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.random.threefry import threefry
from scipy import stats
from support import (
    BACKEND,
    HAS_REMAT,
    close,
    compiled,
    native_grad,
    no_warning,
    numpy,
    reloaded,
    tensor,
)

# Key, counter and result, from the known-answer tests of Random123.
KNOWN = [
    (0, 0, 0, 0, 0x6B200159, 0x99BA4EFE),
    (*[0xFFFFFFFF] * 4, 0x1CB996FC, 0xBB002BE7),
    (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0),
]


@pytest.mark.slow
def test_threefry_gives_the_known_answers(run):
    words = np.uint32(KNOWN).view("int32").T
    result = run(lambda w: ops.stack(threefry((w[0], w[1]), (w[2], w[3]))))(tensor(words, "int32"))
    np.testing.assert_array_equal(numpy(result), words[4:])


def test_uniform_is_the_top_bits_of_the_stream(float64):
    a, b = KNOWN[0][4:]
    assert numpy(mg.random.uniform((3,), dtype="float32", seed=0))[:2].tolist() == [
        (a >> 8) / 2**24,
        (b >> 8) / 2**24,
    ]
    assert numpy(mg.random.uniform((), seed=0)) == ((a >> 5) * 2**26 + (b >> 6)) / 2**53


@pytest.mark.slow
def test_draws_follow_their_distributions():
    values = numpy(mg.random.uniform((5001,), -3, 0.1, seed=1))
    assert values.min() >= -3 and values.max() < 0.1
    assert stats.kstest(values, stats.uniform(-3, 3.1).cdf).pvalue > 0.01
    assert (
        stats.kstest(numpy(mg.random.normal((5001,), 2, 3, seed=1)), stats.norm(2, 3).cdf).pvalue
        > 0.01
    )
    assert numpy(mg.random.uniform((5001,), dtype="bfloat16", seed=1)).max() < 1
    again = compiled(lambda: mg.random.uniform((5001,), -3, 0.1, seed=1), xla=True)()
    assert numpy(again).tobytes() == values.tobytes()


def test_a_generator_moves_on():
    generator = keras.random.SeedGenerator(5)
    first, second = (numpy(mg.random.uniform((4,), seed=generator)) for _ in range(2))
    close(mg.random.uniform((2, 2), seed=5), first.reshape(2, 2), 0)
    assert not np.any(first == second)


SCALED = [
    f"{who}_{how}" for who in ("glorot", "he", "lecun", "random") for how in ("uniform", "normal")
]


@pytest.mark.parametrize("name", [*SCALED, "variance_scaling", "truncated_normal", "orthogonal"])
def test_initializers_have_the_distributions_of_keras(name):
    shape = (3, 30, 50)
    ours, stock = (
        mg.random.Initializer(name, seed=3)(shape),
        type(keras.initializers.get(name))(seed=3)(shape),
    )
    assert stats.ks_2samp(numpy(ours).ravel(), numpy(stock).ravel()).pvalue > 1e-3
    close(numpy(ours).std() / numpy(stock).std(), 1, 0.05)
    if name == "orthogonal":
        close(numpy(ours).reshape(90, 50).T @ numpy(ours).reshape(90, 50), np.eye(50), 1e-5)


@pytest.mark.slow
def test_dropout_keeps_its_stream_through_fit_and_a_file(tmp_path):
    start = mg.random.Initializer(
        "random_normal", seed=keras.random.SeedGenerator(1), mean=1, stddev=0
    )
    dense = keras.layers.Dense(8, kernel_initializer=start)
    model = keras.Sequential([keras.Input((1,)), dense, mg.random.Dropout(0.25, seed=9)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x, generator = np.ones((5, 1), "float32"), keras.random.SeedGenerator(9)
    masks = [numpy(mg.random.uniform((rows, 8), seed=generator)) >= 0.25 for rows in (3, 2, 5)]
    loss = model.fit(x, np.zeros((5, 8)), batch_size=3, verbose=0).history["loss"]
    close(loss, [np.concatenate(masks[:2]).mean() / 0.75**2])
    close(model.predict(x, verbose=0), np.ones((5, 8)))
    close(reloaded(model, tmp_path)(x, training=True), masks[2] / 0.75)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.random.uniform((2,), seed=None), "`seed`"),
        (lambda: mg.random.normal((None, 2), seed=1), "`shape`"),
        (lambda: mg.random.uniform((2,), 1, 1, seed=1), "`minval`"),
        (lambda: mg.random.uniform((2,), dtype="int32", seed=1), "`dtype`"),
        (lambda: mg.random.Initializer("zeros", seed=1), "`name`"),
        (lambda: mg.random.Initializer("glorot", seed=1), "`name`"),
        (lambda: mg.random.Dropout(1, seed=1), "`rate`"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_dropout_draws_alike_for_a_known_and_an_unknown_size():
    x = np.ones((700, 3), "float32")
    kept = numpy(mg.random.uniform(x.shape, seed=5)) >= 0.5

    class Always(mg.random.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    model = keras.Sequential([keras.Input((3,)), Always(0.5, seed=5)])
    for rows in (1, 2, 700):  # After two sizes, TensorFlow traces for any.
        model.layers[0].generator.state.assign([5, 0])
        close(model.predict_on_batch(x[:rows]), 2.0 * kept[:rows])


def test_the_fans_of_an_attention_layer_are_keras_s():
    pytest.importorskip(
        "keras", "3.15"
    )  # Before that, Keras treats such a kernel as a convolution's.
    start = mg.random.Initializer("glorot_uniform", seed=keras.random.SeedGenerator(0))
    attention = keras.layers.MultiHeadAttention(8, 64, kernel_initializer=start)
    attention.build((1, 1, 512), (1, 1, 512))
    kernels = [each for each in attention.get_weights() if each.ndim == 3]
    close([kernel.std() for kernel in kernels], [(2 / (512 + 512)) ** 0.5] * 4, 5e-4)
    assert len({kernel.tobytes() for kernel in kernels}) == 4


def test_copies_of_an_initializer_have_streams_of_their_own():
    def clones():
        start = mg.random.Initializer(seed=keras.random.SeedGenerator(0, name="seeds"))
        layers = [keras.layers.Dense(2, None, False, start) for _ in range(3)]
        model = keras.Sequential([keras.Input((2,)), *layers])
        copies = [keras.models.clone_model(model) for _ in range(2)]
        return [kernel.tobytes() for each in (model, *copies) for kernel in each.get_weights()]

    assert len(set(first := clones())) == 9 and clones() == first


class Cell(keras.Layer):
    state_size = 64

    def __init__(self):
        super().__init__()
        self.drop = mg.random.Dropout(0.5, seed=0)

    def build(self, _):
        pass

    def call(self, x, states):
        return self.drop(x, training=True), states


REPEATS = {
    "an RNN": lambda cell, x: keras.layers.RNN(cell, return_sequences=True)(x),
    "a loop": lambda cell, x: ops.swapaxes(
        ops.scan(lambda c, row: (c, cell(row, [])[0]), x[:, 0], ops.swapaxes(x, 0, 1))[1], 0, 1
    ),
    "a map": lambda cell, x: ops.vectorized_map(lambda row: cell(row, [])[0], x[0])[None],
    "remat": lambda cell, x: keras.remat(lambda x: cell(x, [])[0] ** 2 / 2)(x),
}
REFUSED = {
    "jax": REPEATS,
    "tensorflow": ["a map", "remat"],
    "torch": ["a map", "remat"],
    "mlx": ["a map"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REPEATS)
def test_a_repeated_draw_is_new_and_the_same_in_both_passes_or_refused(name):
    cell, x = Cell(), ops.ones((1, 3, 64))
    with (
        pytest.raises(Exception, match="can't draw new")
        if name in REFUSED[BACKEND]
        else (no_warning() if HAS_REMAT or name != "remat" else pytest.warns(match="Remat"))
    ):
        y, slope = (
            numpy(each)[0] for each in value_and_native_grad(lambda x: REPEATS[name](cell, x), x)
        )
        assert len({step.tobytes() for step in y}) == 3
        close(slope, 2 * y if name == "remat" else y)
    gc.collect()  # Until then, an older torch stays in the remat that failed.
    assert np.isfinite(numpy(cell.drop(x, training=True))).all()


def value_and_native_grad(function, x):
    if (
        BACKEND == "mlx"
    ):  # Its own gradient can't be told from its compiler, where draws are refused.
        return mg.value_and_grad(function)(x)
    values = []
    slope = native_grad(lambda x: values.append(function(x)) or values[0], x)
    return values[0], slope


def draws_in_a_loop(seed, after_keras):
    def body(carry, _):
        if after_keras:
            keras.random.normal((), seed=seed)
        return carry, mg.random.normal((), seed=seed)

    return ops.scan(body, ops.zeros(()), ops.zeros(2))[1]


def in_a_driver(after_keras):
    seed = keras.random.SeedGenerator(1)

    def fun(x):
        return ops.sum(x * x), draws_in_a_loop(seed, after_keras)

    return mg.minimize(fun, np.ones(2, "float32"), has_aux=True, max_iterations=0).aux


def in_an_own_step(after_keras):
    class Drawing(mg.Model):
        def predict_step(self, data):
            with keras.StatelessScope():
                return draws_in_a_loop(self.seed, after_keras)

    model = Drawing()
    model.seed = keras.random.SeedGenerator(1)
    return model.predict(np.ones((2, 1)), verbose=0)


@pytest.mark.parametrize(
    ("run", "after_keras"), [(in_a_driver, False), (in_a_driver, True), (in_an_own_step, False)]
)
def test_draws_in_a_loop_on_held_variables_differ_or_are_refused(run, after_keras):
    if BACKEND in ("torch", "mlx"):  # They trace no loop.
        first, second = run(after_keras)
        assert first != second
    else:
        with pytest.raises(mg.Refusal, match="can't draw new numbers exactly once"):
            run(after_keras)
