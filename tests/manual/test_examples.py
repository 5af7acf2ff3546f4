import re
import runpy

import pytest
from support import ROOT


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs an example as a script, in this process to spare the engine's start-up."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figure(label, output):
    return float(re.search(rf"{label}[^:\n]*: ([-+.e\d]+)", output)[1])


def test_custom_dense(run):
    output = run("custom_dense.py")
    assert "Epoch 20/20" in output
    assert figure("Test accuracy", output) > 95


def test_block_relu(run):
    output = run("block_relu.py", "--epochs", 3)
    assert figure("Test accuracy", output) > 85
    assert figure("Largest difference", output) < 1e-5


def test_black_box_arm(run, tmp_path):
    output = run("black_box_arm.py")
    assert figure("Simulator inside a loss", output) < 2
    assert figure("Black-box loss", output) < 2
    assert (tmp_path / "black_box_arm.png").read_bytes().startswith(b"\x89PNG")


def test_running_state(run):
    output = run("running_state.py")
    assert "[3.0, 10.0, 21.0]" in output
    assert figure("State carried", output) < figure("State reset", output) / 5


def test_flat_optimizer(run):
    output = run("flat_optimizer.py", "--epochs", 2)
    assert "44,426 weights" in output
    assert figure("Polyak, test accuracy", output) > 50
    assert figure("RAlgorithm, test accuracy", output) > 50


def test_burgers_pinn(run, tmp_path, float64):
    output = run("burgers_pinn.py", "--rounds", 1, "--iterations", 100)
    assert figure("Relative L2 error", output) < 0.3
    assert (tmp_path / "burgers_pinn.png").exists()
    exact = runpy.run_path(str(ROOT / "examples" / "burgers_pinn.py"))["exact"]
    assert exact(0.25, 0.5) == pytest.approx(-0.803198420841, abs=1e-11)


def test_quantized_training(run):
    output = run("quantized_training.py")
    assert figure("Trained at 2 bits", output) > figure("Rounded to 2 bits", output) + 2
