"""Each distribution against SciPy's, in NumPy's hands and in the engine's."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from scipy import special, stats
from support import BACKEND, close, compiled, numpy, on_gpu, tensor

N = 20_000
LEVEL = 1e-3  # The seeds are fixed, so a test that passes always does.


def fits(counts, chances):
    """χ², with the rare outcomes taken together."""
    expected = np.asarray(chances) * np.sum(counts)
    is_common = expected > 10
    pairs = [(x[is_common], x[~is_common].sum()) for x in (np.asarray(counts), expected)]
    found, wanted = (np.append(common, [rest] * bool(pairs[1][1])) for common, rest in pairs)
    return (
        found.sum() == np.sum(counts)
        and stats.chisquare(found, wanted, sum_check=False).pvalue > LEVEL
    )


@pytest.mark.parametrize(
    ("name", "arguments", "law"),
    [
        ("truncated_normal", (1, 3), stats.truncnorm(-2, 2, 1, 3)),
        *(("gamma", (a,), stats.gamma(a)) for a in (0.2, 0.999, 1, 2.5, 40, 1e5)),
        *(("beta", pair, stats.beta(*pair)) for pair in [(0.2, 0.5), (1, 1), (5, 0.7), (300, 900)]),
    ],
)
def test_floats_follow_their_distributions(name, arguments, law):
    values = numpy(getattr(mg.random, name)((N,), *arguments, seed=1))
    assert values.dtype == "float32" and law.support()[0] <= values.min()
    assert values.max() <= law.support()[1] and stats.kstest(values, law.cdf).pvalue > LEVEL


def test_a_beta_draw_survives_gamma_draws_that_underflow():
    values = numpy(mg.random.beta((N,), 1e-3, 3e-3, seed=1))
    assert (
        stats.binomtest(int(np.sum(values > 0.5)), N, stats.beta(1e-3, 3e-3).sf(0.5)).pvalue > LEVEL
    )


@pytest.mark.parametrize(
    ("n", "p"),
    [
        (1, 0.3),
        (7, 0.9),
        (19, 0.5),
        (20, 0.5),
        (10**6, 9e-6),
        (10**6, 1.1e-5),
        (300, 0.8),
        (10**7, 0.3),
    ],
)
def test_binomial_draws_follow_their_distribution(n, p):
    values, law = numpy(mg.random.binomial((N,), n, p, seed=2)), stats.binom(n, np.float32(p))
    edges = np.unique([-1, *law.ppf(np.linspace(0, 1, 60)[1:-1]), n])
    assert np.all(values % 1 == 0)
    assert fits(np.histogram(values, edges + 0.5)[0], np.diff(law.cdf(edges)))


def test_binomial_draws_at_the_ends_are_certain():
    close(mg.random.binomial((3,), [50, 50, 0], [0, 1, 0.5], "int32", seed=0), [0, 50, 0], 0)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, 4), (0, 3 * 2**29), (1 - 2**31, 2**31)])
def test_integers_are_the_exact_share_of_the_stream(float64, low, high):
    fractions = numpy(
        mg.random.uniform((N,), seed=3)
    )  # The top 27 and 26 bits of the same two words.
    values = numpy(mg.random.randint((N,), low, high, seed=3)).astype("int64")
    assert np.all(abs(values - low + 0.5 - fractions * (high - low)) <= 0.5 + (high - low) / 2**27)
    assert low <= values.min() and values.max() < high
    if high - low > 1:  # Scaling 32 bits alone would favour some remainders.
        count = 7 if high == 4 else 3
        assert fits(np.bincount(values % count), np.ones(count) / count)


def test_classes_follow_their_logits():
    logits = np.array([[0, 1, -np.inf, 2], [1e4, 1e4 + 1, 0, 1e4]])
    for row, draws in zip(logits, numpy(mg.random.categorical(logits, N, seed=4)), strict=True):
        assert 2 not in draws and fits(np.bincount(draws), special.softmax(row))


def test_each_order_is_equally_likely_and_slices_stay_whole():
    x = tensor(np.arange(8).reshape(2, 4), "int32")
    orders = numpy(
        mg.vmap(lambda key: mg.random.shuffle(x, -1, seed=key))(mg.random.split(5, 2400))
    )
    assert np.all(orders[:, 1] == orders[:, 0] + 4) and np.all(np.sort(orders[:, 0]) == range(4))
    assert fits(np.unique(orders[:, 0], axis=0, return_counts=True)[1], np.ones(24) / 24)


DRAWS = {
    "uniform": lambda one, seed: mg.random.uniform((200,), -one, 3 * one, seed=seed),
    "truncated_normal": lambda one, seed: mg.random.truncated_normal((200,), one, one, seed=seed),
    "gamma": lambda one, seed: mg.random.gamma((100, 2), one * np.float32(0.5), seed=seed),
    "beta": lambda one, seed: mg.random.beta((200,), 30 * one, 2, seed=seed),
    "binomial": lambda one, seed: mg.random.binomial((100, 2), [9, 900], 0.25 * one, seed=seed),
    "randint": lambda one, seed: mg.random.randint((200,), -5, 2**30 * one, seed=seed),
    "categorical": lambda one, seed: mg.random.categorical(ops.eye(3) * one, 50, seed=seed),
    "shuffle": lambda one, seed: mg.random.shuffle(ops.arange(200), seed=seed),
    "split": lambda one, seed: mg.random.split(seed, 100),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWS)
def test_the_engine_draws_what_numpy_does(name):
    on_host, key = numpy(DRAWS[name](1, 6)), tensor([6, 0], "int32")
    by_engine = (lambda f: f) if BACKEND == "torch" else lambda f: compiled(f, xla=True)
    rows = by_engine(mg.vmap(lambda key: DRAWS[name](tensor(1), key)))(key[None])
    close(rows[0], on_host, 2e-6 if name in ("uniform", "truncated_normal", "gamma", "beta") else 0)


def test_split_keys_are_independent_of_each_other_and_of_their_seed():
    keys = mg.random.split(7, 4)
    keys = [7, *keys, *mg.random.split(keys[0], 2), mg.random.split(8, 1)[0]]
    draws = np.stack([numpy(mg.random.normal((N,), seed=key)) for key in keys])
    assert abs(np.corrcoef(draws) - np.eye(len(keys))).max() < 4 / N**0.5


def test_each_row_of_a_map_draws_with_its_key():
    generator = keras.random.SeedGenerator(1)
    keys, draw = mg.random.split(generator, 3), lambda key: mg.random.normal((3,), seed=key)
    close(mg.vmap(draw)(keys), [numpy(draw(key)) for key in keys])
    assert not np.any(numpy(mg.random.split(generator, 3)) == numpy(keys))
    with pytest.raises(mg.Refusal, match=r"random\.split"):
        mg.vmap(lambda _: draw(generator))(keys)


@pytest.mark.slow
def test_a_gamma_draw_moves_with_alpha_as_its_quantile_does(float64):
    alpha = np.repeat([0.03, 0.4, 1, 3, 60, 4000], 20)
    draw = lambda alpha: mg.random.gamma((120,), alpha, seed=8)  # noqa: E731
    values, pull = mg.vjp(draw, tensor(alpha, "float64"))
    share, step = special.gammainc(alpha, numpy(values)), 1e-5 * alpha
    above, below = (np.log(special.gammaincinv(alpha + side, share)) for side in (step, -step))
    close(numpy(pull(1 / values)[0]) / ((above - below) / (2 * step)), np.ones(120), 1e-6)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("normal", ((2,), np.nan), "`mean`"),
        ("normal", ((2,), 0, [1, 2, 3]), "`stddev` has shape"),
        ("truncated_normal", ((2,), 0, -1), "`stddev`"),
        ("uniform", ((2,), 0, [1, -1]), "`minval` must be below"),
        ("uniform", ((2**16, 2**16),), "too large"),
        ("gamma", ((2,), 0), "`alpha`"),
        ("gamma", ((2,), "1"), "`alpha`"),
        ("beta", ((2,), 1, tensor([1, -1])), "`beta`"),
        ("binomial", ((2,), 2.5, 0.5), "`counts`"),
        ("binomial", ((2,), 2**24 + 1, 0.5), "`counts`"),
        ("binomial", ((2,), 2, 1.5), "`probabilities`"),
        ("randint", ((2,), 3, 3), "`minval` must be below"),
        ("randint", ((2,), 0, 300, "uint8"), "`maxval`"),
        ("randint", ((2,), 0, 3, "float32"), "`dtype`"),
        ("categorical", ([1.0, 2.0], 1), "`logits`"),
        ("categorical", ([[-np.inf, -np.inf]], 1), "`logits`"),
        ("categorical", ([[1.0]], -1), "`num_samples`"),
        ("shuffle", ([1, 2], 1), "`axis`"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_generator_alone(name, arguments, message):
    generator = keras.random.SeedGenerator(0)
    if on_gpu() and any(map(ops.is_tensor, arguments)):  # It is not read back to be checked.
        assert np.isnan(numpy(mg.random.beta(*arguments, seed=generator))).tolist() == [False, True]
        return
    with pytest.raises(ValueError, match=message):
        getattr(mg.random, name)(*arguments, seed=generator)
    close(generator.state, [0, 0], 0)


@pytest.mark.parametrize("seed", [-1, 1.0, True, np.zeros(2), np.zeros((3, 2), "int32")])
def test_a_bad_seed_is_named(seed):
    with pytest.raises(ValueError, match="`seed`"):
        mg.random.split(seed, 2)
