"""`mg.portable` is explicit and reversible, and says when it comes too late."""

import random
from concurrent.futures import ThreadPoolExecutor

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from multigrad.base.hooks import EVERYWHERE
from support import close, no_warning, numpy, reloaded, script

pytestmark = pytest.mark.filterwarnings("ignore:.*comes too late")


def seeded():
    return numpy(keras.random.uniform((3,), seed=1))


def test_after_a_block_everything_is_as_before():
    def run(interruption):
        keras.utils.set_random_seed(1)
        dropout, draws = layers.Dropout(0.5), [keras.random.normal(())]
        interruption()
        draws += [keras.random.normal(()), dropout(ops.ones(9), training=True), seeded()]
        return [*map(numpy, draws), random.random(), np.random.rand()]

    def block():
        with pytest.raises(KeyError), mg.portable(2):
            keras.random.normal(()), random.random(), np.random.rand()
            raise KeyError

    np.testing.assert_equal(run(block), run(lambda: None))
    assert not EVERYWHERE


def test_blocks_nest_and_hold_on_every_thread():
    stock, ours = seeded(), numpy(mg.random.uniform((3,), seed=1))
    with mg.portable(1):
        with mg.portable(2):
            inner = random.random()
        assert (inner, random.random()) == (random.Random(2).random(), random.Random(1).random())
        close(ThreadPoolExecutor(1).submit(seeded).result(), ours, 0)
    assert np.all(stock != ours) and np.all(seeded() == stock)


def test_blocks_can_close_in_any_order():
    first, second = mg.portable(1), mg.portable(2)
    first.__exit__(None, None, None)
    close(seeded(), numpy(mg.random.uniform((3,), seed=1)), 0)
    second.__exit__(None, None, None)
    assert not EVERYWHERE


def test_compiled_code_follows_the_block():
    def add_noise(x):
        return x + keras.random.uniform((3,), seed=1)

    model, jitted = (
        keras.Sequential([keras.Input((3,)), layers.Lambda(add_noise)]),
        mg.jit(add_noise),
    )

    def both():
        x = np.zeros((1, 3), "float32")
        return np.concatenate([model.predict(x, verbose=0), numpy(jitted(x))])

    before = both()
    with mg.portable():
        close(both(), [seeded()] * 2, 0)
    close(both(), before, 0)


def test_a_saved_model_loads_in_stock_keras_and_the_other_way_round(tmp_path):
    x = np.ones((2, 3), "float32")
    with mg.portable():
        model = keras.Sequential([keras.Input((3,)), layers.Dropout(0.5), layers.Dense(1)])
        model.save(tmp_path / "model.keras")
    with no_warning():
        stock = keras.models.load_model(tmp_path / "model.keras")
    stock.save(tmp_path / "stock.keras")
    with mg.portable():
        close(keras.models.load_model(tmp_path / "stock.keras")(x), numpy(model(x)), 0)
    close(reloaded(stock, tmp_path)(x), numpy(model(x)), 0)


@pytest.mark.parametrize("seed", [None, -1, 2**31, 1.5, True, "0"])
def test_a_bad_seed_is_named_and_changes_nothing(seed):
    with pytest.raises(ValueError, match="`seed`"):
        mg.portable(seed)
    assert not EVERYWHERE


@pytest.mark.slow
def test_it_says_when_it_comes_too_late():
    script(
        """
        import warnings, multigrad as mg, keras

        def complaint():
            with warnings.catch_warnings(record=True) as caught, mg.portable():
                kept.append(keras.layers.Dropout(0.5))  # One that was made in a block is in time.
            return " ".join(str(each.message) for each in caught)

        warnings.simplefilter("always")
        kept = [keras.layers.ReLU(), keras.random.SeedGenerator(1)]
        keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])  # Nothing holds this one.
        assert not complaint() and not complaint()
        early = keras.initializers.HeNormal()
        assert "too late for the HeNormal" in complaint()
        early = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="first")])
        assert "too late for the Dense 'first'" in complaint()
        del early
        keras.random.normal(())
        assert "too late for the SeedGenerator" in complaint()
        """
    )
