import warnings

import multigrad as mg
import pytest


@pytest.fixture
def portable():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*comes too late")  # Other tests leave layers behind.
        block = mg.portable(3)
    with block:
        yield
