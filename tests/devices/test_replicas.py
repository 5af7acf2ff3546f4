"""Each case runs on two replicas in new processes, and on one device in this one."""

import contextlib
import json

import keras
import numpy as np
import pytest
from replica_cases import CASES, RANDOM_CASES, WHOLE_BATCH_CASES, copies, sharded_case, summed_case
from replica_steps import LOOP_CASES
from sample_ops import product, scale_layer
from support import BACKEND, SUPPORT, close, python
from sweeps import sweep_on
from two_replicas import Replica

pytestmark = pytest.mark.slow
ON_MLX = ("ops", "an op in the loss", "host ops")


@pytest.fixture(scope="module")
def on_two(request, tmp_path_factory):
    """Maps a case to what each replica ended with: its weights and state, or an error."""
    folder = tmp_path_factory.mktemp("replicas")
    selected = [
        x for x in request.session.items if x.path == request.path and hasattr(x, "callspec")
    ]
    names = [x.callspec.params["name"] for x in selected]
    python(SUPPORT / "replica_cases.py", folder, *names, "a summed loss", "sharded weights")
    runs = [json.loads(path.read_text("utf-8")) for path in folder.glob("*.json")]

    def outcomes(name):
        found = [run[name] for run in runs]
        if BACKEND == "mlx" and name not in ON_MLX:
            refusal = (
                "Unable to automatically build" if "sharded" in name else "[multigrad: replicas]"
            )
            assert len(found) == 2 and all(refusal in error for error in found)
            pytest.skip("Refused on MLX: what replicas must share.")
        return found if isinstance(found[0], str) else [row for rows in found for row in rows]

    return outcomes


def expect_as_on_one_device(found, case):
    assert not isinstance(found[0], str), found[0]
    assert len(found) == 2 and found[0] == found[1]
    (expected,) = copies(case(Replica()))
    np.testing.assert_allclose(found[0], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
@sweep_on(
    "tensorflow",
    "an op in the loss",
    "a view",
    "state through time",
    "Keras's draws*",
    "clipping and decay",
    "loss scaling",
    "SOAP",
    "Sophia*",
    "L-BFGS in fit",
    "a weighted mean*",
    "Adversarial",
    "SecondOrder",
    "Sharp",
    "ThroughSuper",
)
@sweep_on(
    "jax",
    "Keras's draws*",
    "SOAP",
    "Sophia*",
    "SAM",
    "accumulation*",
    "L-BFGS on*",
    "chunks*",
    "OneForward",
)
def test_two_replicas_end_equal_and_as_one_device(on_two, name):
    expect_as_on_one_device(on_two(name), CASES[name])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("clipping by norm", "clip_gradient' would compute `norm` from one replica's rows"),
        ("clipping by norm in the loss", "would compute `norm`"),
        ("clipping by norm in a full-batch loss", "would compute `norm`"),
        ("an input without rows", "must be the batch"),
        ("a learned step", "`gradient_scale` from one replica's rows"),
        ("batch normalization", "among the replicas, through batch normalization"),
        ("PerExample", "`jacobian` or `hessian` would cover only one replica's rows"),
        ("ByHand", "applies a gradient that differs between the replicas"),
        ("AssignsAStatistic", "assigned a value that differs between the replicas"),
        ("SumsByHand", "differentiates a sum over rows"),
        ("a step with a summed loss", "differentiates a sum over rows"),
        ("Sophia in fit", "names `hvp`, but its step runs once for all replicas"),
        ("SAM with a loss scale", "inside a `LossScaleOptimizer`"),
        ("SAM on a summed loss", "`reduction='sum'`"),
        ("a loss that mixes rows", "split among the replicas"),
    ],
)
def test_what_needs_the_whole_batch_is_right_or_refused(on_two, name, message):
    if BACKEND == "jax":
        expect_as_on_one_device(on_two(name), WHOLE_BATCH_CASES[name])
    else:
        assert all(message in error for error in on_two(name))


@pytest.mark.parametrize(
    ("name", "message"),
    [("a loop of its own", "which is mirrored"), ("updates in a loop", "Use a Python loop")],
)
def test_loops_are_as_on_one_device_or_refused(on_two, name, message):
    if BACKEND == "tensorflow":
        assert all(message in error for error in on_two(name))
    else:
        expect_as_on_one_device(on_two(name), LOOP_CASES[name])


@pytest.mark.parametrize("name", RANDOM_CASES)
def test_replicas_never_drift_silently(on_two, name):
    first, second = on_two(name)
    if BACKEND == "torch":  # Each process draws its own numbers.
        assert "on different replicas" in first and "on different replicas" in second
    else:
        assert not isinstance(first, str) and first == second


def test_sharded_weights(on_two):
    if BACKEND == "torch":
        for error in on_two("sharded weights"):
            assert "`ModelParallel` has sharded" in error
    else:
        expect_as_on_one_device(on_two("sharded weights"), sharded_case)


def test_a_summed_loss(on_two):
    if BACKEND == "torch":
        assert all("`reduction='sum'`" in error for error in on_two("a summed loss"))
    else:
        expect_as_on_one_device(on_two("a summed loss"), summed_case)


def test_on_torch_a_keras_without_ddp_is_refused(monkeypatch):
    model = keras.Sequential([keras.Input((1,)), scale_layer(product, 2.0)])
    model.compile(keras.optimizers.SGD(0.25), "mae")
    one, outcome = np.ones((1, 1)), contextlib.nullcontext()
    if BACKEND == "torch":
        monkeypatch.setattr("multigrad_torch.replicas._FIT_USES_DDP", False)
        for module in ("replicas", "functions"):
            monkeypatch.setattr(f"multigrad_torch.{module}.has_group", lambda: True)
        monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
        outcome = pytest.raises(RuntimeError, match=r"need Keras 3\.16 or later")
    with outcome:
        model.train_on_batch(one, 0 * one)
    close(model.get_weights()[0], 2.0 if BACKEND == "torch" else 1.75)
