import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.random.threefry import threefry
from scipy import stats
from support import close, compiled, numpy, reloaded, tensor

# Key, counter and result, from the known-answer tests of Random123.
KNOWN = [
    (0, 0, 0, 0, 0x6B200159, 0x99BA4EFE),
    (*[0xFFFFFFFF] * 4, 0x1CB996FC, 0xBB002BE7),
    (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0),
]


def test_known_answers(run):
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


def test_distributions():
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
