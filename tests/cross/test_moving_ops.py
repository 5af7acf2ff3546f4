"""Each engine trains and saves in a process of its own; then each loads what the others saved."""

import numpy as np
import pytest
from support import BACKENDS, script

TRAIN = """
    import sys, keras, numpy as np
    from sample_ops import dense_layer, rounded_product, scale_layer
    folder, backend = sys.argv[1], keras.config.backend()

    random = np.random.default_rng(0)
    x, y = random.normal(size=(100, 6)).astype("float32"), random.integers(0, 3, 100)
    start = [random.normal(0, 0.3, shape) for shape in [(6, 16), (16,), (16, 3), (3,)]]
    for name, layer in (("stock", keras.layers.Dense), ("custom", dense_layer)):
        model = keras.Sequential([keras.Input((6,)), layer(16, "relu"), layer(3, "softmax")])
        model.set_weights(start)
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(x, y, epochs=10, shuffle=False, verbose=0)
        moved = [(new - old).ravel() for new, old in zip(model.get_weights(), start)]
        np.save(f"{folder}/{name}-{backend}.npy", np.concatenate(moved))

    model = keras.Sequential([keras.Input((1,)), scale_layer(rounded_product, 1.2)])
    model.compile(keras.optimizers.SGD(0.25), "mae")
    model.save(f"{folder}/{backend}.keras")
"""
RESUME = """
    import sys, keras, numpy as np, sample_ops
    for path in sys.argv[1:]:
        model = keras.models.load_model(path, custom_objects={"SGD": keras.optimizers.SGD})
        x = np.array([[2.0]])
        assert model.predict(x, verbose=0) == 2
        model.fit(x, np.zeros((1, 1)), verbose=0)
        np.testing.assert_allclose(model.get_weights()[0], 1.2 - 0.25 * 2, rtol=1e-6)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops")
    for backend in BACKENDS:
        script(TRAIN, folder, backend=backend)
    return folder


def test_custom_and_stock_dense_agree_across_backends(folder):
    runs = np.stack([np.load(path) for path in folder.glob("*.npy")])
    assert len(runs) == 6
    assert np.abs(runs).max() > 0.01
    assert np.ptp(runs, axis=0).max() < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_saved_rule_trains_on_the_other_backends(folder, backend):
    script(
        RESUME,
        *[folder / f"{other}.keras" for other in BACKENDS if other != backend],
        backend=backend,
    )
