import pytest
from generated import run

pytestmark = pytest.mark.slow


def test_generated_models_keep_the_invariants():
    faults, counts = run(range(12))
    assert not faults, "\n".join(faults)
    assert counts["ran"] > counts["refused"]
