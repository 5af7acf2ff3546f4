"""On each backend the examples reach their figures, and the backends agree."""

import re
import runpy

import pytest
from example_runs import BASIC, is_quick, is_refused, runs_on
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


def case(value, is_quick):
    return pytest.param(value, marks=[] if is_quick else pytest.mark.sweep)


def pytest_generate_tests(metafunc):
    """A test that takes `runs` bears the name of its example."""
    if "runs" in metafunc.fixturenames:
        name = f"{metafunc.function.__name__.removeprefix('test_')}.py"
        cases = [case(x, is_quick(name, x)) for x in BACKENDS if not is_refused(name, x)]
        metafunc.parametrize("runs", cases, indirect=True)


@pytest.fixture
def runs(request):
    return runs_on(request.param)


def figure(label, output):
    return float(re.search(rf"{label}[^:\n]*: ([-+.e\d]+)", output)[1])


def test_custom_dense(runs):
    output = runs["custom_dense.py"].output
    assert "Epoch 20/20" in output
    assert figure("Test accuracy", output) > 95


def test_block_relu(runs):
    output = runs["block_relu.py"].output
    assert figure("Test accuracy", output) > 85
    assert figure("Largest difference", output) < 1e-5


def test_black_box_arm(runs):
    output = runs["black_box_arm.py"].output
    assert figure("Simulator inside a loss", output) < 2
    assert figure("Black-box loss", output) < 2
    assert runs["black_box_arm.py"].files["black_box_arm.png"].startswith(b"\x89PNG")


def test_running_state(runs):
    output = runs["running_state.py"].output
    assert "[3.0, 10.0, 21.0]" in output
    assert figure("State carried", output) < figure("State reset", output) / 5


def test_flat_optimizer(runs):
    output = runs["flat_optimizer.py"].output
    assert "44,426 weights" in output
    assert figure("Polyak, test accuracy", output) > 50
    assert figure("RAlgorithm, test accuracy", output) > 50


def test_burgers_pinn(runs):
    output = runs["burgers_pinn.py"].output
    assert figure("Relative L2 error", output) < 0.3
    assert "burgers_pinn.png" in runs["burgers_pinn.py"].files
    exact = runpy.run_path(str(ROOT / "examples" / "burgers_pinn.py"))["exact"]
    assert exact(0.25, 0.5) == pytest.approx(-0.803198420841, abs=1e-11)


def test_quantized_training(runs):
    output = runs["quantized_training.py"].output
    assert figure("Trained at 2 bits", output) > figure("Rounded to 2 bits", output) + 2


def test_gan(runs):
    output = runs["gan.py"].output
    assert "Epoch 10/10" in output and runs["gan.py"].files["gan.png"].startswith(b"\x89PNG")
    assert figure("Generated images", output) < 2  # A plain grey image is at 3.


def test_private_training(runs):
    assert figure("Test accuracy", runs["private_training.py"].output) > 80


def test_phase_retrieval(runs):
    assert figure("Phase error", runs["phase_retrieval.py"].output) < 0.02  # The phase spans 2.8.
    assert runs["phase_retrieval.py"].files["phase_retrieval.png"].startswith(b"\x89PNG")


def test_hyperparameters(runs):
    output = runs["hyperparameters.py"].output
    for rows in ("validation", "test"):
        assert figure(f"By gradient, {rows} error", output) < figure(
            f"By grid, {rows} error", output
        )


def test_neural_ode(runs):
    assert figure("Forecast error", runs["neural_ode.py"].output) < 10
    assert runs["neural_ode.py"].files["neural_ode.png"].startswith(b"\x89PNG")


def test_foreign_code(runs):
    output = runs["foreign_code.py"].output
    assert figure("gravity", output) == pytest.approx(4, abs=0.01)
    assert figure("friction", output) == pytest.approx(0.3, abs=0.01)


def test_cartpole(runs):
    assert figure("Mean return", runs["cartpole.py"].output) >= 475
    assert runs["cartpole.py"].files["cartpole.png"].startswith(b"\x89PNG")


def test_spiking_digits(runs):
    run = runs["spiking_digits.py"]
    assert figure("Test accuracy", run.output) > 90 and figure("Spread", run.output) > 0.1
    assert run.files["spiking_digits.png"].startswith(b"\x89PNG")


def test_explain(runs):
    run = runs["explain.py"]
    assert figure("Test accuracy", run.output) > 90 and run.files["explain.png"].startswith(
        b"\x89PNG"
    )
    for method in ("Grad-CAM", "Integrated gradients", "Guided backprop"):
        assert figure(method, run.output) > 55  # A map that ignores the class has 50.


def test_compress(runs):
    original, pruned, quantized = runs["compress.py"].output.splitlines()
    assert figure("accuracy", original) > 92
    assert figure("zeros", pruned) == 90 and figure("values", quantized) <= 16
    for line in (pruned, quantized):
        assert figure("accuracy", line) >= figure("accuracy", original) - 1


@pytest.mark.parametrize(
    "name", [case(name, name in BASIC) for name in sorted(set(EXAMPLES) - {"distributed.py"})]
)
def test_each_example_agrees_across_backends(name):
    runs = {x: runs_on(x)[name].values for x in BACKENDS if not is_refused(name, x)}
    if epochs := EPOCHS_COMPARED.get(name):
        runs = {backend: {k: v[:epochs] for k, v in run.items()} for backend, run in runs.items()}
    rows = differences.compare(runs, rtol=0, atol=1e-5)
    print(differences.table(rows))
    assert rows and not [row for row in rows if row.problem]


def test_the_manual_shows_what_the_first_example_records():
    page = (ROOT / "docs/checking.md").read_text("utf-8")
    table = page.split("```text\n")[1].split("\n\n")[0]
    shown = [re.split(r"  +", line)[:2] for line in table.splitlines()[1:]]
    values = runs_on(BACKENDS[0])["custom_dense.py"].values
    assert shown == [[name, str(value.shape)] for name, value in values.items()]
