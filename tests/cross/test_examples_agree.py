import re

import pytest
from example_runs import runs_on
from multigrad.compare import differences
from support import BACKENDS, ROOT

pytestmark = pytest.mark.slow
EXAMPLES = [
    path.name
    for path in (ROOT / "examples").glob("*.py")
    if "import multigrad" in path.read_text("utf-8")
]
# Sooner or later, rounding puts a weight on the other side of a quantization level.
EPOCHS_COMPARED = {"quantized_training.py": 3}


@pytest.mark.parametrize("name", sorted(set(EXAMPLES) - {"distributed.py"}))
def test_each_example_agrees_across_backends(name):
    runs = {backend: runs_on(backend)[name].values for backend in BACKENDS}
    if epochs := EPOCHS_COMPARED.get(name):
        runs = {backend: {k: v[:epochs] for k, v in run.items()} for backend, run in runs.items()}
    rows = differences.compare(runs, rtol=0, atol=1e-5)
    print(differences.table(rows))
    assert rows and not [row for row in rows if row.problem]


def test_the_manual_shows_what_the_first_example_records():
    page = (ROOT / "docs/checking.md").read_text("utf-8")
    table = page.split("```text\n")[1].split("\n\n")[0]
    shown = [re.split(r"  +", line)[:2] for line in table.splitlines()[1:]]
    values = runs_on("jax")["custom_dense.py"].values
    assert shown == [[name, str(value.shape)] for name, value in values.items()]
