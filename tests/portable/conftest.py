import gc
import warnings

import multigrad as mg
import keras
import pytest


@pytest.fixture(scope="module", autouse=True)
def few_objects():
    """`mg.portable` looks at each live object, and earlier tests leave millions."""
    gc.freeze()


@pytest.fixture(scope="module")
def block(few_objects):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*comes too late")  # Other tests leave layers behind.
        opened = mg.portable()
    with opened:
        yield


@pytest.fixture
def portable(block, clean_keras):
    keras.utils.set_random_seed(3)
