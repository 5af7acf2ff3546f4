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


def test_block_relu():
    output = run("block_relu.py", "--epochs", 5)
    assert figure("Test accuracy", output) > 85
    assert figure("Largest difference", output) < 1e-5


def test_black_box_arm(tmp_path):
    output = run("black_box_arm.py", cwd=tmp_path)
    assert figure("Simulator inside a loss", output) < 2
    assert figure("Black-box loss", output) < 2
    assert (tmp_path / "black_box_arm.png").read_bytes().startswith(b"\x89PNG")
