import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from support import BACKENDS, ENGINES, GUESTS, ROOT, SUPPORT, python, script

pytestmark = pytest.mark.slow

# Enough to record without starting an engine.
LIGHT = """
import importlib.util, itertools, os, sys, time, numpy as np
from pathlib import Path
spec = importlib.util.find_spec("multigrad").submodule_search_locations[0]
records = {}
exec(Path(spec, "compare", "records.py").read_text("utf-8"), records)
indices, odd = itertools.count(), os.environ["KERAS_BACKEND"] == "torch"
def record(name, value):
    folder, backend = Path(os.environ["MULTIGRAD_RECORDS"]), os.environ["KERAS_BACKEND"]
    records["write"](folder, next(indices), name, np.asarray(value), backend)
print("start-up noise")
"""


def compare(tmp_path, code, *options):
    (tmp_path / "script.py").write_text(code)
    arguments = ["-m", "multigrad", "compare", tmp_path / "script.py", *options]
    return python(*arguments, backend=None, check=False, cwd=tmp_path)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("record('a', 1); assert not odd, 'boom'", "torch crashed with exit status 1"),
        ("record('a', 1); time.sleep(99 * odd)", "torch timed out after 5 s"),
        ("record('a', 1); odd or record('a', 2)", "missing on torch"),
        ("record('a', [1, np.nan if odd else 1])", "NaN on torch"),
        ("record('a', [1] * (1 + odd))", "another shape: (1,) on jax"),
        ("record('a', np.inf if odd else 1.0)", "jax != torch"),
        ("record('a', 2**60 + odd)", "jax != torch"),
        ("record('a', 1 + 2e-5 * odd)", "pass --portable"),
        ("os.fork() or (record('a', odd), os._exit(0)); os.wait(); record('b', 1)", "jax != torch"),
        ("pass", "Nothing was recorded"),
    ],
)
def test_it_never_agrees_by_default(tmp_path, code, message):
    result = compare(tmp_path, LIGHT + code, "--timeout", 5)
    assert result.returncode in (1, 2)
    assert message in result.stdout + result.stderr
    assert ("start-up noise" in result.stdout + result.stderr) == ("torch " in message[:6])


def test_tolerances_arguments_and_json(tmp_path):
    code = LIGHT + "record('a', np.inf); record('b', 100 + odd * float(sys.argv[2]))"
    result = compare(tmp_path, code, "--rtol", 0.02, "--json", "--", "--json", 1)
    report = json.loads(result.stdout)
    assert (result.returncode, report["agree"], report["backends"]) == (0, True, sorted(BACKENDS))
    assert [value["difference"] for value in report["values"]] == [0, 1]


def test_record_model_points_at_the_layer_at_fault(tmp_path):
    code = """
        import multigrad as mg, keras, numpy as np
        from sample_layers import Total
        from sample_ops import declare, dense_layer
        odd = keras.config.backend() == "torch"
        x = np.float32([[1, 2], [3, -1]])
        for name, forward, backward in [("rule", 1, 1 + odd), ("layer", 1 + odd, 1)]:
            op = declare(lambda x: x * forward, lambda dy: dy * backward)
            start = mg.random.Initializer(seed=1)
            first = keras.layers.Dense(2, kernel_initializer=start, name=f"before_{name}")
            total = Total(streams=2, name=f"after_{name}")
            model = keras.Sequential([first, mg.OpLayer(op, name=name), total])
            model.compile(loss="mse")
            mg.testing.record_model(model, x, x)
            assert not total.state.any()
    """
    result = compare(tmp_path, textwrap.dedent(code), "--json")
    names = [(each["name"], each["problem"]) for each in json.loads(result.stdout)["values"]]
    second = names.index(("before_layer/kernel", None))
    assert result.returncode == 1
    assert next(name for name, problem in names if problem) == "rule input gradient"
    assert next(name for name, problem in names[second:] if problem) == "layer output"
    assert ("after_rule/state_0 after the call", None) in names


@pytest.mark.sweep
def test_the_same_seed_gives_the_same_run(tmp_path):
    code = """
        import multigrad as mg, keras, numpy as np
        from sample_optimizers import Momentum
        def train(optimizer):
            seeds = keras.random.SeedGenerator(0)
            start = mg.random.Initializer("he_normal", seed=seeds)
            x = keras.ops.convert_to_numpy(mg.random.normal((400, 4), seed=seeds))
            model = keras.Sequential([
                keras.layers.Dense(16, "tanh", kernel_initializer=start),
                mg.random.Dropout(0.3, seed=seeds),
                keras.layers.Dense(1, kernel_initializer=start),
            ])
            model.compile(optimizer, "mse")
            model.fit(x, np.sin(x[:, :1]), batch_size=4, shuffle=False, verbose=0)
            return np.concatenate([weight.ravel() for weight in model.get_weights()])
        mg.testing.record("uniform", mg.random.uniform((999,), -0.3, 7, seed=1))
        mg.testing.record("normal", mg.random.normal((999,), seed=1))
        mg.testing.record("float32", train("adam"))
        mg.use_float64()
        mg.testing.record("float64", train(Momentum(0.01, momentum=0.875)))
    """
    result = compare(tmp_path, textwrap.dedent(code), "--json", "--backends", ",".join(GUESTS))
    assert result.returncode == 0, result.stdout + result.stderr
    gaps = {each["name"]: each["difference"] for each in json.loads(result.stdout)["values"]}
    assert gaps["uniform"] == 0 and gaps["normal"] < 1e-6
    assert gaps["float32"] < 1e-5 and gaps["float64"] < 1e-10


@pytest.mark.sweep
def test_the_distributed_example_agrees_across_backends():
    example = ROOT / "examples" / "distributed.py"
    output = python("-m", "multigrad", "compare", example, "--backends", ",".join(GUESTS)).stdout
    assert "jax, tensorflow, torch agree" in output


def test_the_backends_command():
    command = [Path(sys.executable).with_name("multigrad"), "backends"]
    environment = {**os.environ, "KERAS_BACKEND": "nonsense"}
    output = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout
    lines = [line.split() for line in output.splitlines()[1:]]
    installed = [line for line in lines if line[1][0].isdigit()]
    assert [line[0] for line in lines] == sorted(ENGINES)
    assert [(line[0], line[-1]) for line in installed] == [
        (n, f"multigrad_{n}.plugin") for n in sorted(BACKENDS)
    ]


def test_a_plugin_from_another_package(tmp_path):
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--target", tmp_path]
    python("-m", "pip", "install", *options, ROOT / "tests" / "numpy_plugin")
    code = """
        import multigrad as mg, keras, numpy as np
        from multigrad.extend.conformance import check_plugin
        from sample_layers import Total
        from sample_ops import rounded
        check_plugin(forward_only=True)
        model = keras.Sequential([keras.Input((1,)), mg.OpLayer(rounded), Total(streams=1)])
        assert model.predict(np.float32([[1.2], [2.7]]), batch_size=1, verbose=0).tolist() == [[1], [4]]
    """
    script(code, backend="numpy", PYTHONPATH=os.pathsep.join([str(tmp_path), str(SUPPORT)]))


def test_a_script_may_not_pin_its_backend(tmp_path):
    code = "import os; os.environ['KERAS_BACKEND'] = 'jax'; import multigrad as mg; mg.testing.record('a', 1)"
    result = compare(tmp_path, code, "--backends", "jax,torch")
    assert result.returncode == 2 and "torch was replaced by jax" in result.stderr


def test_sigterm_ends_the_runs_too(tmp_path):
    code = (
        "import os, pathlib, time; pathlib.Path('pid').write_text(str(os.getpid())); time.sleep(99)"
    )
    (tmp_path / "script.py").write_text(code, "utf-8")
    command = subprocess.Popen(
        [sys.executable, "-m", "multigrad", "compare", "script.py"], cwd=tmp_path
    )
    deadline = time.monotonic() + 30
    while not ((pid := tmp_path / "pid").exists() and pid.read_text("utf-8")):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    command.terminate()
    assert command.wait(30) == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text("utf-8")), 0)
