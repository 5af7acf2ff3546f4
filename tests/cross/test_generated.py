import pytest
from generated import run

pytestmark = pytest.mark.slow
# Seed 3 nests derivatives so deeply that it takes longer than all of these together. The last three
# add foreign code, saving, and `fit` with a model's own step.
SEEDS = [0, 1, 2, *range(4, 12), 123, 177, 284]


def test_generated_models_keep_the_invariants():
    faults, counts = run(SEEDS)
    assert not faults, "\n".join(faults)
    assert counts["ran"] > counts["refused"]
