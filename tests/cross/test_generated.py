import pytest
from generated import run

pytestmark = pytest.mark.slow
# Quick ones that together have each job, foreign and compiled code, two optimizers, averages and views.
SEEDS = [1, 4, 6, 7, 10, 12, 13, 14, 21, 24, 27, 32, 33, 49]


@pytest.mark.parametrize("seeds", [SEEDS[::2], pytest.param(SEEDS[1::2], marks=pytest.mark.sweep)])
def test_generated_models_keep_the_invariants(seeds):
    faults, counts = run(seeds)
    assert not faults, "\n".join(faults)
    assert counts["ran"] > counts["refused"]
