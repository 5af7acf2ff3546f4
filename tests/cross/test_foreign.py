"""Runs the tests of foreign code with all three engines installed, once on each backend."""

import numpy as np
import pytest
from support import BACKENDS, ROOT, python, script

pytestmark = pytest.mark.slow
SAVE_OR_LOAD = """
import sys, keras, numpy as np, multigrad as mg
from foreign_cases import torch_network, wave, wave_model
backend, folder, x = keras.config.backend(), sys.argv[2], np.ones((2, 3, 4), "float32")
if sys.argv[1] == "save":
    inputs = keras.Input((3, 4))
    h = keras.layers.Reshape((6, 2))(mg.TorchLayer(torch_network)(inputs))
    for engine in ("jax", "tensorflow", "torch"):
        h = wave_model(engine).layers[0](h)
    model = keras.Model(inputs, h)
    model.compile("sgd", "mse")
    model.fit(x, np.zeros((2, 6, 2)), verbose=0)
    model.save(f"{folder}/{backend}.keras")
for name in sys.argv[3:]:
    [wave(engine) for engine in ("jax", "tensorflow", "torch")]
    model = keras.models.load_model(f"{folder}/{name}.keras", compile=False)
    np.save(f"{folder}/{name}-on-{backend}", model.predict(x, verbose=0))
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_pair(backend):
    result = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/foreign", backend=backend, cwd=ROOT
    )
    assert "skipped" not in result.stdout


def test_saved_models_move_between_backends(tmp_path):
    for index, backend in enumerate(BACKENDS):
        script(SAVE_OR_LOAD, "save", tmp_path, *BACKENDS[: index + 1], backend=backend)
    script(SAVE_OR_LOAD, "load", tmp_path, *BACKENDS[1:], backend=BACKENDS[0])
    outputs = [np.load(path) for path in tmp_path.glob("*.npy")]
    assert len(outputs) == 8 and np.ptp(outputs[0]) > 1e-3 and np.ptp(outputs, axis=0).max() < 1e-5


def test_only_the_engines_in_use_are_imported():
    code = """
    import sys, multigrad as mg
    unused, used = mg.foreign_op("tensorflow")(lambda x: x), mg.foreign_op("jax")(lambda x: x * x)
    before = set(sys.modules)
    assert float(mg.grad(used)(3.0)) == 6
    assert "multigrad_jax.guest" in sys.modules and "multigrad_tensorflow.guest" not in sys.modules
    assert "tensorflow" in before or "tensorflow" not in sys.modules
    """
    script(code, backend="torch")
