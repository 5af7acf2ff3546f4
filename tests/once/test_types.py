"""An op's parameters keep their types for a type checker. It needs no engine, so it runs once."""

import pytest
from support import ROOT, python

pytestmark = pytest.mark.slow

PROGRAM = """
import multigrad as mg

@mg.op
def bare(x: float, *, levels: int = 4) -> float: return x

@mg.op(name="named")
def named(x: float, *, levels: int = 4) -> float: return x

@mg.host_op("()->()")
def hosted(x: float, *, levels: int = 4) -> float: return x

bare(1.0, levels=2), named(x=1.0), hosted(1.0, levels=2), mg.ops.spike(1.0, width=2.0)
bare(1.0, levels="2")
named(1.0, level=2)
hosted()
mg.ops.spike(1.0, width="wide")
"""


def test_mypy_checks_calls_to_ops(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", tmp_path / "cache"]
    output = python("-m", "mypy", *options, tmp_path / "program.py", check=False, cwd=ROOT).stdout
    errors = [line for line in output.splitlines() if ": error:" in line]
    found = [(int(line.split(":")[1]), line.split()[-1]) for line in errors]
    assert found == [(14, "[arg-type]"), (15, "[call-arg]"), (16, "[call-arg]"), (17, "[arg-type]")]
