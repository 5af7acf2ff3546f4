import gc
import os
import re
from importlib import metadata
from importlib.util import find_spec

import multigrad as mg  # Picks the engine before Keras starts.
import keras
import pytest
from hypothesis import HealthCheck, settings
from multigrad.base.keras_internals import KERAS_STATE
from multigrad.engine import precision
from multigrad.engine.plugin import plugin
from packaging.version import Version
from shortcuts import take_shortcuts
from support import BACKEND, compiled
from sweeps import is_swept
from unfused import leave_kernels_unfused

# At Python's default of 700, looking for cycles among the engines' objects takes a tenth of the time.
gc.set_threshold(50_000)
leave_kernels_unfused()
take_shortcuts()
# CPython maps memory whenever a call crosses the edge of a chunk of frames. This opens a large chunk.
pytest.Function.runtest.__code__ = pytest.Function.runtest.__code__.replace(co_stacksize=2**15)

# Leave some of a GPU's memory for the processes that tests start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

# `tox -e extras` has all of these packages, and runs these files on each backend.
NEEDS = {
    "export/test_onnx.py": ["onnxruntime"],
    "foreign/test_hugging_face.py": ["peft", "torch", "transformers"],
    "foreign/test_torch_effects.py": ["torch"],
    "foreign/test_torch_layer.py": ["torch"],
    "loops/test_against_torch.py": ["torch"],
    "ops/test_against_optimistix.py": ["optimistix"],
    "views/test_against_peers.py": ["captum", "torch"],
    "host/test_simulator.py": ["grpc", "matplotlib"],
    "training/test_gan.py": ["matplotlib", "sklearn"],
}
collect_ignore = [path for path, packages in NEEDS.items() if not all(map(find_spec, packages))]
collect_ignore.append("recipes")  # Named on the command line, its file runs all the same.

# What an older Keras or engine says of its own features, and the version that has each.
OLDER_REFUSALS = {
    "BatchNormalization: {'renorm'": ("Keras", "3.14"),
    "Unrecognized format=torch": ("Keras", "3.15"),
    "keras/src/tree/torchtree_impl.py": ("Keras", "3.15"),  # A break in a compiled graph.
    "`steps_per_execution` must be 1": ("Keras", "3.16"),
    "`JaxprInputEffect` Write": ("JAX", "0.10"),  # A closed-over `Ref`, in nested `jit`s.
    "Attempted to flatten multiple dimensions": ("torch", "2.13"),  # Of a sharded weight.
    "No registered 'TensorListScatterIntoExistingList'": ("TensorFlow", "2.22"),
}

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def clean_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    # Keras files a JAX tracer's mask under its `id`, and keeps it if another thread frees the tracer.
    KERAS_STATE.set_global_attribute("_keras_mask_dict", None)
    if BACKEND == "torch":
        import torch

        torch.compiler.reset()  # Past its limit of variants, Dynamo quietly stops compiling.
        if plugin().repeats(
            "weight", []
        ):  # In torch 2.11, a failed remat ends only once it is freed.
            gc.collect()


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """A test that looks for leaks need not search all that the engines cached for earlier files."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def without_inductor(request, monkeypatch):
    """Dynamo and AOTAutograd trace the same graphs, which then run without a C++ compiler."""
    is_wanted = os.environ.get("FULL_SWEEP") or request.node.get_closest_marker("inductor")
    if BACKEND == "torch" and not is_wanted:
        import torch

        monkeypatch.setitem(torch.compile.__kwdefaults__, "backend", "aot_eager")


@pytest.fixture(autouse=True)
def full_precision():
    """Expected values are good to float32, which a GPU's products are not by default."""
    with plugin().setting("full precision"):
        yield


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Wraps a function so that it runs eagerly, or under the engine's compiler."""
    return compiled if request.param == "compiled" else lambda function, variables=(): function


@pytest.fixture(
    params=[False, pytest.param(True, marks=pytest.mark.slow if BACKEND == "torch" else ())]
)
def jit(request):
    """A value for Keras's `jit_compile`."""
    return request.param


@pytest.fixture
def has_float64():
    """For a test that needs it. Where there is none, it checks the refusal in its place."""
    if BACKEND == "mlx":
        with pytest.raises(mg.Refusal, match="On MLX, Keras has no float64"):
            mg.use_float64()
        pytest.skip("Refused on MLX: float64.")


@pytest.fixture
def float64(has_float64):
    with precision.SETTINGS:
        mg.use_float64()
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an older version, a test may end in a refusal of something that came later."""
    try:
        return (yield)
    except Exception as error:
        asked = re.search(r"needs? (Keras|JAX|TensorFlow|torch) ([\d.]+) or later", str(error))
        needs = [need for text, need in OLDER_REFUSALS.items() if text in str(error)]
        for package, since in [asked.groups()] if asked else needs:
            if Version(metadata.version(package.lower())) < Version(since):
                pytest.skip(f"Refused before {package} {since}.")
        raise


pytest_runtest_setup = pytest_runtest_call


def pytest_configure(config):
    config.addinivalue_line("markers", "inductor: on torch, compiles with Inductor in every run")
    config.addinivalue_line("markers", "sweep_cases: what `sweeps.sweep_on` leaves on a test")


def pytest_itemcollected(item):
    if is_swept(item):
        item.add_marker(pytest.mark.sweep)


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("FULL_SWEEP"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("sweep")])
        items[:] = [x for x in items if not x.get_closest_marker("sweep")]


def pytest_collection_finish():
    gc.freeze()  # Makes each later collection skip the engines' millions of objects.
