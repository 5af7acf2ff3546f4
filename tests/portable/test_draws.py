"""Keras's draws under `mg.portable`: they are `mg.random`'s, independent, and saved with the model."""

import itertools

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import stats
from support import BACKEND, close, numpy, reloaded, tensor
from sweeps import sweep_on

pytestmark = pytest.mark.usefixtures("portable")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, ((3,), 1.0, 2.0)) for name in ("normal", "truncated_normal", "uniform", "beta")),
        ("gamma", ((3,), 2.0)),
        ("binomial", ((3,), 50, 0.5)),
        ("randint", ((3,), 0, 99)),
        ("categorical", (np.eye(3), 5)),
        ("shuffle", (np.arange(9),)),
    ],
)
def test_keras_draws_what_multigrad_does(name, arguments):
    ours, theirs = (keras.random.SeedGenerator(5) for _ in range(2))
    for _ in range(2):
        expected = numpy(getattr(mg.random, name)(*arguments, seed=ours))
        close(getattr(keras.random, name)(*arguments, seed=theirs), expected, 0)


def test_it_takes_the_bounds_and_seeds_that_keras_s_layers_pass():
    units = numpy(mg.random.uniform((4,), seed=tensor([-1, 0], "int32")))
    close(keras.random.uniform((4,), 2, -1, seed=2**32 - 1), 2 - 3 * units)
    close(keras.random.uniform((4,), 2, 2, seed=-1), [2] * 4)


def test_dropout_keeps_the_entries_whose_numbers_reach_the_rate():
    x, is_kept = ops.ones((4, 3, 5)), numpy(mg.random.uniform((4, 1, 5), seed=2)) >= 0.25
    close(keras.random.dropout(x, 0.25, (None, 1, 5), seed=2), np.ones((4, 3, 5)) * is_kept / 0.75)
    close(
        keras.random.dropout(x, tensor(0.25), (4, 1, 5), seed=2),
        np.ones((4, 3, 5)) * is_kept / 0.75,
    )
    close(keras.random.dropout(x, 1.0), np.zeros((4, 3, 5)))
    with pytest.raises(ValueError, match="`rate`"):
        keras.random.dropout(x, 1.5)


def test_layers_steps_and_unseeded_draws_are_independent():
    size, noise = 5000, [layers.GaussianNoise(1.0) for _ in range(2)]
    draws = [layer(ops.zeros((1, size)), training=True) for layer in noise * 2]
    draws += [keras.random.normal((size,)) for _ in range(2)]
    draws += [keras.initializers.RandomNormal(0, 1)((size,)) for _ in range(2)]
    draws = [numpy(each).ravel() for each in draws]
    assert all(stats.kstest(each, stats.norm.cdf).pvalue > 1e-3 for each in draws)
    assert (
        max(abs(np.corrcoef(a, b)[0, 1]) for a, b in itertools.combinations(draws, 2))
        < 4 / size**0.5
    )


@sweep_on("torch", "True")
def test_fit_draws_once_a_step_and_inference_never(jit):
    model = keras.Sequential(
        [keras.Input((1,)), layers.Dense(8, None, False, "ones"), layers.Dropout(0.25)]
    )
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=jit)
    x, y = np.ones((5, 1), "float32"), np.zeros((5, 8), "float32")
    generator = keras.random.SeedGenerator(int(numpy(model.layers[1].seed_generator.state)[0]))
    masks = [numpy(mg.random.uniform((rows, 8), seed=generator)) >= 0.25 for rows in (3, 2, 3, 2)]
    history = model.fit(x, y, batch_size=3, epochs=2, validation_data=(x, y), verbose=0).history
    close(history["loss"], np.concatenate(masks).reshape(2, -1).mean(1) / 0.75**2)


class Sampling(keras.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.generator = draw, keras.random.SeedGenerator(4)

    def call(self, x):
        return self.draw(keras.random, x, self.generator)


@pytest.mark.parametrize(
    "draw",
    [
        lambda random, x, seed: random.uniform(ops.shape(x), seed=seed),
        lambda random, x, seed: random.beta((ops.shape(x)[0], 1), 2.0, 3.0, seed=seed),
        lambda random, x, seed: random.randint(ops.shape(x), 0, 9, seed=seed),
        lambda random, x, seed: random.categorical(x, 3, seed=seed),
        lambda random, x, seed: random.shuffle(x, seed=seed),
    ],
)
def test_a_layer_can_draw_for_a_batch_of_unknown_size(draw):
    inputs, x = keras.Input((3,)), np.arange(15, dtype="float32").reshape(5, 3) / 9
    model = keras.Model(inputs, Sampling(draw)(inputs))
    close(model(x), numpy(draw(mg.random, tensor(x), 4)))


def test_an_rnn_draws_nothing_in_inference():
    rnn = layers.GRU(2, dropout=0.5, recurrent_dropout=0.5)
    rnn(ops.ones((1, 2, 2)))
    close(numpy(rnn.cell.seed_generator.state)[1], 0)


def test_a_draw_that_would_be_repeated_is_refused():
    dropout = layers.Dropout(0.5)
    with pytest.raises(Exception, match=r"multigrad: map"):
        mg.vmap(lambda x: dropout(x, training=True))(ops.ones((2, 3)))


def noisy():
    inner = keras.Sequential([layers.GaussianNoise(1.0), layers.LSTM(2, dropout=0.5)])
    return keras.Sequential([keras.Input((3, 4)), layers.Dropout(0.5), inner])


@pytest.mark.parametrize("how", ["model", "weights", "shards"])
def test_a_saved_model_goes_on_with_its_draws(how, tmp_path):
    model, x = noisy(), ops.ones((4, 3, 4))
    first = numpy(model(x, training=True))
    if how == "model":
        other = reloaded(model, tmp_path)
    else:
        path = str(tmp_path / f"model.weights.{'h5' if how == 'weights' else 'json'}")
        model.save_weights(path, max_shard_size=None if how == "weights" else 1.3e-7)
        (other := noisy()).load_weights(path)
    second = numpy(model(x, training=True))
    assert abs(second - first).max() > 0.01
    close(other(x, training=True), second, 0)


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_layer_that_draws_with_no_seed_builds_and_then_draws_anew_or_is_refused(is_eager):
    class Noise(keras.Layer):
        def call(self, x):
            return x + keras.random.uniform(ops.shape(x))

    model = keras.Model(x := keras.Input((1,)), Noise()(x))
    model.compile(run_eagerly=is_eager)
    try:
        draws = model.predict(np.zeros((3, 1)), batch_size=1, verbose=0)
    except mg.Refusal as refusal:
        assert refusal.code == "draw" and BACKEND in ("jax", "mlx")
    else:
        assert len(np.unique(draws)) == 3
