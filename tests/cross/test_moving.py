"""Each engine trains and saves in a process of its own; then each loads what the others saved."""

import numpy as np
import pytest
from export_case import check_export
from support import BACKEND, BACKENDS, python, script

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for backend in BACKENDS:
        python("moving_models.py", "save", folder, backend=backend)
    return folder


def test_custom_and_stock_dense_agree_across_backends(folder):
    runs = np.stack([np.load(path) for path in folder.glob("*-dense-*.npy")])
    assert len(runs) == 6
    assert np.abs(runs).max() > 0.01
    assert np.ptp(runs, axis=0).max() < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_rules_state_and_optimizers_go_on_from_the_other_backends(folder, backend):
    python("moving_models.py", "resume", folder, backend=backend)


def test_a_codebook_loads_on_another_backend(tmp_path):
    path = tmp_path / "codebook.keras"
    script(
        "import sys, codebook; codebook.trained()[0].save(sys.argv[1])", path, backend="tensorflow"
    )
    for backend in ("jax", "torch"):
        script(
            "import sys, codebook, keras; codebook.check(keras.models.load_model(sys.argv[1]))",
            path,
            backend=backend,
        )


def test_jax_exports_a_saved_model(tmp_path):
    assert BACKEND == "jax"
    check_export(tmp_path, "tf_saved_model")
