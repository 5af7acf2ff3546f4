import pytest
from support import BACKENDS, script

SAVE = """
    import sys, keras, numpy as np
    from sample_layers import Affine, Counter
    model = keras.Sequential([keras.Input((2,)), layer := Affine(w=2.0, streams=2), Counter()])
    stem = f"{sys.argv[1]}/{keras.config.backend()}"
    np.save(stem, layer.state)
    model.predict(np.ones((3, 2)), batch_size=2, verbose=0)
    model.save(f"{stem}.keras")
"""
RESUME = """
    import sys, keras, numpy as np, multigrad as mg, sample_layers
    for stem in sys.argv[1:]:
        model, start = keras.models.load_model(f"{stem}.keras"), np.load(f"{stem}.npy")
        layer, counter = model.layers
        expected = start * [[8], [4]] + [[7], [3]]
        np.testing.assert_allclose(model.predict(np.ones((2, 2)), verbose=0), expected + 3, atol=1e-5)
        assert counter.state == {"calls": 3, "rows": 5}
        mg.reset_states(model)
        np.testing.assert_array_equal(layer.state, start)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    for backend in BACKENDS:
        script(SAVE, folder, backend=backend)
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
def test_state_goes_on_and_resets_on_the_other_backends(folder, backend):
    script(RESUME, *[folder / other for other in BACKENDS if other != backend], backend=backend)
