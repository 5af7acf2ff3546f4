"""What foreign code does on an accelerator, on stand-ins for one. Nothing here needs a real one."""

import os
import types
from unittest import mock

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.engine.guests import guest_for
from multigrad.engine.rule import ResultSpec
from support import BACKEND, close, compiled, tensor

X = np.float32([1, 2])
LEAVES_MEMORY = {
    "jax": ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    "tensorflow": ("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
}


def test_a_guest_leaves_the_backend_some_memory_unless_the_user_chose(engine, monkeypatch):
    for name, _ in LEAVES_MEMORY.values():
        monkeypatch.delenv(name)
    mg.foreign_op(engine)
    for each, (name, value) in LEAVES_MEMORY.items():
        assert os.environ.get(name) == (value if each == engine != BACKEND else None)
        monkeypatch.setenv(name, "chosen")
    mg.foreign_op(engine)
    assert {os.environ[name] for name, _ in LEAVES_MEMORY.values()} == {"chosen"}


def rounds_to_tf32(engine):
    module = __import__(engine)
    if engine == "jax":
        return module.config.jax_default_matmul_precision != "highest"
    if engine == "torch":
        return module.backends.cudnn.conv.fp32_precision == "tf32"
    return module.config.experimental.tensor_float_32_execution_enabled()


def test_a_driver_turns_tf32_off_in_the_guest(engine):
    op = mg.foreign_op(engine)(lambda x: (x - (5.0 if rounds_to_tf32(engine) else 3.0)) ** 2)
    if engine != BACKEND:  # The tests themselves turn it off in the backend.
        close(op(X), (X - 5) ** 2)
    close(mg.minimize(lambda x: ops.sum(op(x)), X).x, [3, 3], 1e-4)
    assert rounds_to_tf32(engine) == (engine != BACKEND)


@pytest.mark.extras
def test_a_generator_is_seeded_on_a_device_that_lists_none():
    torch = pytest.importorskip("torch")
    from multigrad_torch.module_calls import _seeded

    generator, make = torch.Generator().manual_seed(1), torch.Generator
    mps = types.SimpleNamespace(
        get_rng_state=lambda _: generator.get_state(),
        set_rng_state=lambda state, _: generator.set_state(state),
    )
    assert all(hasattr(torch.mps, name) for name in vars(mps))
    before, draws = generator.get_state(), []
    with (
        mock.patch("torch.get_device_module", return_value=mps),
        mock.patch("torch.Generator", lambda _: make()),
    ):
        for seed in (7, 7, 8):
            with _seeded(torch.tensor([seed, 0]), torch.device("mps")):
                draws.append(torch.rand((), generator=generator))
    assert draws[0] == draws[1] != draws[2] and torch.equal(generator.get_state(), before)


@pytest.mark.extras
def test_a_torch_guest_takes_read_only_arrays_without_dlpack():
    """NumPy 2.0 can't export those. A tensor that outlives the loan has values of its own."""
    pytest.importorskip("torch")
    memory = np.ones(3, "float32")
    (lent := memory[:]).flags.writeable = False
    with mock.patch("torch.from_dlpack", None), guest_for("torch").borrowing() as lend:
        kept = lend(lent)[1:]
    memory[:] = 0
    assert kept.tolist() == [1, 1]


if BACKEND == "torch":
    import torch
    from multigrad_torch.host import _share

    class OnCuda(torch.Tensor):
        """Says that it is on a GPU, and has its values on the CPU."""

        device = torch.device("cuda", 0)

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    @pytest.mark.extras
    @pytest.mark.parametrize("engine", ["jax", "tensorflow"])
    @pytest.mark.parametrize("has_gpu", [False, True])
    def test_a_guest_borrows_after_a_wait_or_gets_a_copy(engine, has_gpu):
        pytest.importorskip(engine)
        guest, events = guest_for(engine), []
        stream = types.SimpleNamespace(synchronize=lambda: events.append("wait"))
        cuda, from_host, to = mock.Mock(), guest.from_host, torch.Tensor.to
        cuda.current_stream.return_value = stream

        def receive(x):
            events.append(x.device.type)
            return from_host(x.as_subclass(torch.Tensor))

        def move(y, device, *args, **kwargs):
            events.append(f"to {device}")
            return to(y, "cpu", *args, **kwargs)

        double = guest.compile(lambda x: [x + x])
        with (
            mock.patch.multiple(guest, has_device=lambda *_: has_gpu, from_host=receive),
            mock.patch("torch.get_device_module", return_value=cuda),
            mock.patch("torch.Tensor.to", move),
        ):
            inputs, specs = [torch.tensor(X).as_subclass(OnCuda)], [ResultSpec((2,), "float32")]
            (y,) = _share(guest, lambda xs, lend: double(lend(xs[0])), specs, inputs)
        close(y, 2 * X)
        assert events == (
            ["wait", "cuda", "to cuda:0", "wait"] if has_gpu else ["cpu", "to cuda:0"]
        )
        assert not guest.has_device("mps", 0)

    @pytest.mark.extras
    def test_tensorflow_is_never_passed_a_stream():
        tf = pytest.importorskip("tensorflow")
        with mock.patch.object(type(tf.constant(1)), "__dlpack__", None):
            close(mg.foreign_op("tensorflow")(lambda x: x + x)(X), 2 * X)

    def test_batches_that_a_loader_left_on_the_cpu_are_moved():
        devices = []

        def note(x):
            devices.append(x.device.type)
            return x

        class Own(mg.Model):
            def predict_step(self, x):
                return torch.zeros(note(x).shape, device="cpu")

        module = torch.nn.Identity()
        module.forward = note
        calls, own = (mg.foreign_op("torch")(note), mg.TorchLayer(module)), Own()
        with keras.device("meta"):  # The one other device that each build has.
            for call in calls:
                assert call(torch.ones(2)).is_meta and devices[-1] == "meta"
            devices.clear()
            own.predict(torch.utils.data.DataLoader(torch.ones(2, 1)), verbose=0)
        assert devices == ["meta"] * 2


if BACKEND == "tensorflow":

    @pytest.mark.extras
    def test_jax_code_is_lowered_for_tensorflow_s_devices():
        pytest.importorskip("jax")
        op = mg.foreign_op("jax")(lambda x: x * x)
        with mock.patch(
            "tensorflow.config.list_logical_devices", lambda kind: ["GPU"] * (kind == "GPU")
        ):
            function = compiled(op).get_concrete_function(tensor(X))
        (node,) = (x for x in function.graph.get_operations() if x.type == "XlaCallModule")
        assert node.get_attr("platforms") == [b"CPU", b"CUDA"]
        close(function(tensor(X)), X * X)
