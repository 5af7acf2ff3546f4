import pytest
from generated import run

pytestmark = pytest.mark.slow
# Quick ones that together have each job, foreign and compiled code, two optimizers, averages and views.
SEEDS = [1, 4, 6, 7, 10, 12, 13, 14, 21, 24, 27, 32, 33, 49]


def test_generated_models_keep_the_invariants():
    faults, counts = run(SEEDS)
    assert not faults, "\n".join(faults)
    assert counts["ran"] > counts["refused"]
