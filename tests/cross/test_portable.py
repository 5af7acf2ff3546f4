"""Stock Keras agrees across the backends under `mg.portable`, and not without it."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
from support import BACKENDS, ROOT, SUPPORT, python
from survey.known import FAILING_ON_MLX
from survey.report import survey

pytestmark = pytest.mark.slow
# One case of each kind that differs in stock Keras. The repairs' own tests have a case for each.
DIFFERING = ["random.dropout", "initializers.HeNormal", "ops.abs", "layers.RandomZoom"]
ALIKE_ON_JAX_AND_MLX = [
    "ops.norm, ties",
    "losses.CategoricalCrossentropy, saturated",
    "layers.Resizing, bicubic",
    "optimizers.ScheduleFreeAdamW",
    "Model.fit, a callback assigns",
]
WIDE = [each for each in BACKENDS if each != "mlx"]  # MLX has no float64.
RESUMING = "mlx" if "mlx" in BACKENDS else BACKENDS[0]
QUICK = "|".join(f"^{name}$" for name in DIFFERING + ALIKE_ON_JAX_AND_MLX)


@pytest.mark.sweep
def test_the_survey_finds_the_differences_in_stock_keras():
    expected = DIFFERING + ([] if set(BACKENDS) == {"jax", "mlx"} else ALIKE_ON_JAX_AND_MLX)
    assert set(survey(BACKENDS, QUICK).differences) == set(expected)


def test_the_survey_finds_none_under_portable_and_knows_each_name():
    more = r"^random\.[^gb]|^initializers|^activations.*lu$|^ops.median|Attention, masked"
    report = survey(BACKENDS, f"{QUICK}|{more}", ["portable"])
    assert report.count > 40 and (report.differences, report.errors, report.unknown) == ({}, {}, [])


@pytest.mark.sweep
@pytest.mark.parametrize("flags", [[], ["eager"], *[["float64"]] * (len(WIDE) > 1)])
def test_the_whole_survey_finds_none(flags):
    report = survey(WIDE if "float64" in flags else BACKENDS, "", ["portable", *flags])
    assert not report.differences
    assert {name for name, errors in report.errors.items() if "mlx" in errors} <= {*FAILING_ON_MLX}


def run_compare(*arguments, backends=BACKENDS):
    command = "-m", "multigrad", "compare", "--json", "--backends", ",".join(backends)
    return python(*command, *arguments, backend=None, check=False)


def compare(*arguments, **options):
    result = run_compare(*arguments, **options)
    report = json.loads(result.stdout)
    assert not report["errors"], result.stderr[-3000:]
    return report


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    """The report on all the scripts, which share a process on each backend, and the files that it left."""
    folder = tmp_path_factory.mktemp("portable")
    return compare("--portable", "--seed", 1, SUPPORT / "stock_runs.py", "--", folder), folder


def test_scripts_that_know_nothing_of_multigrad_agree(unedited):
    paths = [SUPPORT / "stock_runs.py", *(ROOT / "examples" / "stock").glob("*.py")]
    assert len(paths) == 4 and not any("import multigrad" in x.read_text("utf-8") for x in paths)
    report = unedited[0]
    assert report["agree"], report["first_divergence"]
    shapes = {each["name"]: each["shape"] for each in report["values"]}
    count = 4 + 2 * bool(find_spec("tensorflow")) + bool(find_spec("grain"))
    assert [shapes[f"fit {number + 1}: loss"] for number in range(count)] == [[3]] * count
    assert shapes["fit 1: conv2d/kernel"] == [3, 3, 1, 16]


@pytest.mark.parametrize(
    "backend", [pytest.param(x, marks=[pytest.mark.sweep] * (x != RESUMING)) for x in BACKENDS]
)
def test_a_run_goes_on_with_the_same_draws_on_another_backend(unedited, backend):
    folder = unedited[1]
    python(
        "-c",
        "import multigrad as mg, stock_runs; mg.portable(1); stock_runs.resume()",
        folder,
        backend=backend,
    )
    whole = np.load(folder / f"{backend}.npy")
    for saved_on in BACKENDS:
        np.testing.assert_allclose(np.load(folder / f"{saved_on}-{backend}.npy"), whole, 0, 1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["convnet", "transformer", "lstm"])
def test_each_script_agrees_in_float64(name):
    script = ROOT / "examples" / "stock" / f"{name}.py"
    options = "--portable", "--float64", "--atol", 1e-10, script
    if "mlx" in BACKENDS:
        result = run_compare(*options)
        assert result.returncode and "On MLX, Keras has no float64" in result.stdout + result.stderr
    if len(WIDE) > 1:
        assert compare(*options, backends=WIDE)["agree"]
