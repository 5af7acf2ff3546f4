"""JAX needs TensorFlow for a SavedModel."""

import pytest
from export_case import check_export
from support import BACKEND

pytestmark = pytest.mark.slow


def test_jax_exports_a_saved_model(tmp_path):
    assert BACKEND == "jax"
    check_export(tmp_path, "tf_saved_model")
