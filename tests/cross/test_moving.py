"""Each engine trains and saves in a process of its own; then each loads what the others saved."""

import numpy as np
import pytest
from moving_models import ramp_after
from support import BACKENDS, close, python, script

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for backend in BACKENDS:
        python("moving_models.py", "save", folder, backend=backend)
    return folder


@pytest.fixture(scope="module")
def resumed(folder):
    return {
        backend: python("moving_models.py", "resume", folder, backend=backend, check=False)
        for backend in BACKENDS
    }


def test_custom_and_stock_dense_agree_across_backends(folder):
    runs = np.stack([np.load(path) for path in folder.glob("*-dense-*.npy")])
    assert len(runs) == 2 * len(BACKENDS)
    assert np.abs(runs).max() > 0.01
    assert np.ptp(runs, axis=0).max() < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_rules_state_and_optimizers_go_on_from_the_other_backends(resumed, backend):
    assert resumed[backend].returncode == 0, resumed[backend].stderr[-4000:]


def test_foreign_code_predicts_alike_wherever_it_was_saved_and_loaded(folder, resumed):
    outputs = [np.load(path) for path in folder.glob("*-foreign-on-*.npy")]
    assert len(outputs) == len(BACKENDS) ** 2
    assert np.ptp(outputs[0]) > 1e-3 and np.ptp(outputs, axis=0).max() < 1e-5


def test_a_baked_model_loads_without_multigrad(folder):
    code = """
        import sys
        sys.modules["multigrad"] = None  # Importing it now fails.
        import keras, numpy as np
        for name in sys.argv[2:]:
            model = keras.models.load_model(f"{sys.argv[1]}/{name}-baked.keras")
            np.save(f"{sys.argv[1]}/{name}-baked", model(np.ones((1, 1))))
    """
    script(code, folder, *BACKENDS)
    for name in BACKENDS:
        close(np.load(folder / f"{name}-baked.npy"), ramp_after(2))
