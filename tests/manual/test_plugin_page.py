"""The plugins that the manual shows are the ones that are tested."""

import os
import re

import pytest
from pages import BLOCK
from support import BACKEND, ROOT, SUPPORT, script

PAGE = (ROOT / "docs" / "plugins.md").read_text("utf-8")
NUMPY_PLUGIN, CONFORMANCE = BLOCK.findall(PAGE)
EXCERPTS = re.findall(r"^```py\n# (\S+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)

TRAINING = """
import multigrad as mg
import keras
import numpy as np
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


def test_the_excerpts_are_from_the_mlx_plugin():
    assert len(EXCERPTS) > 4
    for name, excerpt in EXCERPTS:
        source = (ROOT / "backends" / "multigrad_mlx" / name).read_text("utf-8")
        lines = (line.strip() for line in source.splitlines())  # Each search goes on from the last.
        assert all(x.strip() in lines for x in excerpt.splitlines() if x.strip() != "..."), excerpt


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="This plugin is for torch.")
def test_the_required_methods_are_enough_to_train_and_to_conform(tmp_path):
    (installed := tmp_path / "small_torch-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: small-torch\nVersion: 0\n", "utf-8")
    entry = "[multigrad.backends]\ntorch = small_torch:SmallTorchPlugin"
    (installed / "entry_points.txt").write_text(entry, "utf-8")
    script(TRAINING + CONFORMANCE, PYTHONPATH=os.pathsep.join([str(tmp_path), str(SUPPORT)]))
