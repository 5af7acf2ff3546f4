import re

from support import ROOT, python


def run(name, *arguments, **kwargs):
    return python(ROOT / "examples" / name, *arguments, **kwargs).stdout


def figure(label, output):
    return float(re.search(rf"{label}[^:\n]*: ([-+.e\d]+)", output)[1])


def test_custom_dense():
    output = run("custom_dense.py")
    assert "Epoch 20/20" in output
    assert figure("Test accuracy", output) > 95
