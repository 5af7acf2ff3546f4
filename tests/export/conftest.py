import multigrad as mg
import keras
import numpy as np
import pytest
from sample_ops import tripled_slope
from support import BACKEND


@pytest.fixture(autouse=True)
def has_exports(tmp_path):
    if BACKEND == "mlx":
        (model := keras.Sequential([keras.Input((1,)), mg.OpLayer(tripled_slope)]))(np.ones((1, 1)))
        with pytest.raises(
            NotImplementedError, match="only compatible with TensorFlow, JAX and Torch"
        ):
            model.export(tmp_path / "exported")
        pytest.skip("Refused on MLX: Keras's exports.")
