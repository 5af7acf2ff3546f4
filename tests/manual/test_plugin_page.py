"""The plugins that the manual shows are the ones that are tested."""

import re
import tomllib

import pytest
from pages import BLOCK
from support import BACKEND, ROOT, script

PAGE = (ROOT / "docs" / "plugins.md").read_text("utf-8")
NUMPY_PLUGIN, TORCH_PLUGIN, DERIVATIVES, CONFORMANCE = BLOCK.findall(PAGE)

TRAINING = """
import keras
from multigrad.engine.plugin import plugin

assert type(plugin()).__name__ == "SmallTorchPlugin"

# The rule is not the true slope, so ignoring it would show: one step moves w by 5x.
product = mg.op(lambda x, w: x * w)
product.backward(lambda dy, x: (None, 5 * dy * x))
model = keras.Sequential([keras.Input((1,)), mg.OpLayer(product, {"w": mg.Weight((), "ones")})])
model.compile(keras.optimizers.SGD(1.0), lambda _, y: y)
model.fit(np.float32([[2]]), np.float32([[0]]), verbose=0)
assert model.weights[0].numpy() == -9
"""


def test_the_page_shows_the_numpy_plugin():
    source = (ROOT / "tests" / "numpy_plugin" / "multigrad_numpy.py").read_text("utf-8")
    assert source.endswith(NUMPY_PLUGIN)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="The example is a plugin for torch.")
def test_the_plugin_with_gradients_gives_known_derivatives_and_conforms(tmp_path):
    declared = tomllib.loads(re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    target = declared["project"]["entry-points"]["multigrad.backends"]["torch"]
    (tmp_path / f"{target.partition(':')[0]}.py").write_text(TORCH_PLUGIN, "utf-8")
    (installed := tmp_path / "small_torch-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: small-torch\nVersion: 0\n", "utf-8")
    (installed / "entry_points.txt").write_text(f"[multigrad.backends]\ntorch = {target}", "utf-8")
    script(DERIVATIVES + TRAINING + CONFORMANCE, PYTHONPATH=str(tmp_path))
