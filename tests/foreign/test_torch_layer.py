"""Needs torch. `tests/cross/test_foreign.py` runs it on each backend."""

import multigrad as mg
import keras
import numpy as np
import pytest
import torch
from foreign_cases import torch_network
from keras import ops
from support import BACKEND, close, compiled, numpy, reloaded, sgd_step, tensor
from torch import nn

X, Y = np.random.default_rng(0).normal(size=(2, 10, 3, 4)).astype("float32")


def model_of(module, shape=(3, 4), **settings):
    return keras.Sequential([keras.Input(shape), mg.TorchLayer(module, **settings)])


def test_it_ends_where_a_torch_loop_does():
    model, module = model_of(torch_network), torch_network()
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.5)
    for start in (0, 4, 8) * 2:
        optimizer.zero_grad()
        x, y = (torch.tensor(each[start : start + 4]) for each in (X, Y))
        nn.functional.mse_loss(module(x), y).backward()
        optimizer.step()
    wanted = dict(module.named_parameters()) | dict(module.named_buffers())
    assert [each.name for each in model.weights] == list(wanted) and "last.weight" not in wanted
    for variable in model.weights:
        close(variable, wanted[variable.name].detach().numpy(), 1e-5)
    outputs = module.eval()(torch.tensor(X)).detach().numpy()
    close(model.predict(X, batch_size=4, verbose=0), outputs, 1e-5)
    close(model.layers[0].to_module().eval()(torch.tensor(X)).detach().numpy(), outputs, 1e-5)


def test_both_passes_see_one_mask_and_each_call_a_new_one():
    layer, before = mg.TorchLayer(nn.Dropout(0.5), seed=0), torch.get_rng_state()
    masks = []
    for _ in range(2):
        y, dx = mg.value_and_grad(lambda x: layer(x, training=True))(ops.ones(64))
        close(dx, numpy(y))
        masks.append(numpy(y))
    assert set(masks[0]) == {0, 2} and (masks[0] != masks[1]).any()
    assert torch.equal(before, torch.get_rng_state())
    close(layer(ops.ones(2)), [1, 1])


def test_it_trains_with_dropout_and_goes_on_after_loading(tmp_path):
    model = model_of(torch_network(0.2), name="encoder")
    model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(X, X, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    with pytest.raises(ValueError, match=r"custom_objects=\{'encoder': module"):
        reloaded(model, tmp_path)
    loaded = reloaded(model, tmp_path, custom_objects={"encoder": torch_network(0.2)})
    close(loaded(X, training=True), numpy(model(X, training=True)))


def test_a_frozen_layer_keeps_its_weights_and_statistics():
    model = model_of(nn.BatchNorm1d(3))
    model.trainable = False
    close(model(X, training=True), X, 1e-4)
    assert not model.trainable_weights and not model.weights[2].numpy().any()


def test_arguments_and_integer_inputs():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.eye(3), freeze=False)

        def forward(self, ids, *, scale, mode):
            assert mode == "plain"
            return {"rows": self.table(ids).relu_() * scale}

    layer = mg.TorchLayer(Lookup())
    gradient = mg.grad(lambda: layer(np.int32([2, 2]), scale=tensor(3), mode="plain"), wrt=layer)()
    close(gradient[0], np.diag([0, 0, 6]))


def test_mixed_precision_and_float64(float64):
    wanted = sgd_step(model_of(torch_network, dtype="float32"), X, Y, loss="mse")
    model = model_of(torch_network, dtype="mixed_bfloat16")
    assert ops.dtype(model(X)) == "bfloat16"
    for found, exact in zip(sgd_step(model, X, Y, loss="mse"), wanted, strict=True):
        close(found, exact, 5e-2)
    module, x = torch_network().double().eval(), np.float64(X) / 3
    close(
        mg.TorchLayer(module)(tensor(x, "float64")), module(torch.tensor(x)).detach().numpy(), 1e-12
    )


def test_second_derivatives_and_maps():
    module = torch_network().eval()
    layer, x = mg.TorchLayer(module), torch.tensor(X, requires_grad=True)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        (slope,) = torch.autograd.grad((module(x) ** 3).sum(), x, create_graph=True)
    (curve,) = torch.autograd.grad(slope[..., 0].sum(), x)
    close(mg.vmap(mg.grad(lambda row: layer(row[None]) ** 3))(X), slope.detach().numpy(), 1e-5)
    close(
        mg.jvp(mg.grad(lambda x: layer(x) ** 3), (X,), (np.ones_like(X) * [1, 0, 0, 0],))[1],
        curve.numpy(),
        1e-4,
    )


def test_one_module_on_parallel_branches():
    module = nn.Linear(64, 64, bias=False)
    layers = [mg.TorchLayer(module) for _ in range(4)]
    for index, layer in enumerate(layers):
        layer.set_weights([index * np.eye(64)])
    branches = compiled(lambda x: ops.stack([layer(x)[0, 0] for layer in layers]))
    for _ in range(50):
        close(branches(ops.ones((256, 64))), [0, 1, 2, 3])


def test_an_exception_costs_no_weights():
    class Fragile(nn.BatchNorm1d):
        fails = False

        def forward(self, x):
            if self.fails and not torch._subclasses.fake_tensor.is_fake(x):
                raise ZeroDivisionError
            return super().forward(x)

    model = model_of(module := Fragile(3))
    model.compile("sgd", "mse")
    model.fit(X, Y, verbose=0)
    before, module.fails = model.get_weights(), True
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, verbose=0)
    for old, new in zip(before, model.get_weights(), strict=True):
        close(new, old, 0)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"takes a `torch\.nn\.Module`"):
        mg.TorchLayer(nn.Linear)
    with pytest.raises(ValueError, match="lazy module"):
        mg.TorchLayer(nn.LazyLinear(2))
    branching = mg.foreign_op("torch")(lambda x: x if x.sum() > 0 else -x)
    if BACKEND == "torch":
        close(branching(-1.0), 1)
    else:
        with pytest.raises(RuntimeError, match=r"without values.*host_op"):
            branching(-1.0)
