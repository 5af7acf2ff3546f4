import pytest
from support import script

pytestmark = pytest.mark.slow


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
