import functools

import multigrad as mg
import keras
import numpy as np
import pytest
import torch
from foreign_cases import torch_network
from keras import ops
from nestings import assert_nested_slopes, assert_slopes, with_derivatives
from support import BACKEND, close, compiled, numpy, reloaded, sgd_step, tensor
from torch import nn
from torch_cases import Custom

pytestmark = [] if BACKEND == "torch" else pytest.mark.extras
X, Y = np.random.default_rng(0).normal(size=(2, 10, 3, 4)).astype("float32")


def model_of(module, shape=(3, 4), **settings):
    return keras.Sequential([keras.Input(shape), mg.TorchLayer(module, **settings)])


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_complex_parameters_are_refused_and_buffers_are_not():
    with pytest.raises(TypeError, match=r"'weight' is complex.*view_as_complex"):
        mg.TorchLayer(nn.Linear(2, 2, dtype=torch.complex64))
    turned = Custom(lambda self, x: (x * self.turn).imag, turn=torch.tensor(2j))
    close(mg.TorchLayer(turned)(X), 2 * X)


def test_buffers_keep_their_dtypes():
    def wrapping(self, x):
        assert (self.small.dtype, self.half_.dtype) == (torch.uint8, torch.float16)
        self.small += 100
        return x * self.small

    small, half = torch.tensor(200, dtype=torch.uint8), torch.ones(1).half()
    layer = mg.TorchLayer(Custom(wrapping, small=small, half_=half))
    for factor in (44, 144):
        close(layer(X), factor * X)


@pytest.mark.parametrize("value", [np.int64(2**40 + 1), np.float64(1 + 2**-40)])
def test_64_bit_buffers_are_kept_or_refused(value):
    def last_bit(self, x):
        return x * ((self.wide - 2**40) if value > 2 else (self.wide - 1) * 2**40).float()

    module = Custom(last_bit, wide=torch.tensor(value))
    if BACKEND in ("jax", "mlx"):
        with pytest.raises(ValueError, match=r"values in 'wide'.*use_float64"):
            mg.TorchLayer(module)
    else:
        close(model_of(module).predict(X, verbose=0), X)


def test_a_count_that_outgrows_32_bits_is_kept_or_refused():
    layer = mg.TorchLayer(Custom(lambda self, x: x + 0 * self.n.mul_(2**30), n=torch.tensor(8)))
    if BACKEND in ("jax", "mlx"):
        with pytest.raises(OverflowError, match="beyond int32"):
            layer(X)
        with pytest.raises(ValueError, match="values in 'n'"):
            layer.load_own_variables({"0": np.int64(2**33)})
    else:
        layer(X)
        assert int(layer.to_module().n) == 2**33


def test_a_frozen_module_with_a_buffer_keeps_its_dropout():
    module = Custom(lambda self, x: nn.functional.dropout(x, 0.5, self.training), b=torch.ones(1))
    layer = mg.TorchLayer(module, trainable=False, seed=0)
    assert set(numpy(layer(ops.ones(64), training=True))) == {0, 2}


def test_a_new_dropout_rate_gets_new_masks():
    layer = mg.TorchLayer(module := nn.Dropout(0.0), seed=0)
    layer(ops.ones(64), training=True)
    module.p = 0.5
    first, second = (numpy(layer(ops.ones(64), training=True)) for _ in range(2))
    assert (first != second).any()


def test_a_parameter_tied_across_layers_is_refused():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    layers = [mg.TorchLayer(first, name="first"), mg.TorchLayer(second, name="second")]
    with pytest.raises(ValueError, match="'first' and 'second' share the parameter 'weight'"):
        keras.Sequential([keras.Input((3, 4)), *layers])(X)
    close(layers[1](X), second(torch.tensor(X)).detach().numpy())


@functools.cache
def ramp(size):
    return torch.arange(size)


def caching(self, x):
    if self.table is None or len(self.table) < x.shape[1]:
        self.table = torch.arange(x.shape[1], device=x.device)[:, None] * self.rates
    self.seen, self.seen_shape = x, x.shape
    return x * self.table[: x.shape[1]].to(x.device) + ramp(x.shape[2]).to(x.device)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Custom(caching, table=None, rates=torch.rand(4)),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: Custom(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(4, 4, batch_first=True)),
        lambda: nn.BatchNorm1d(3, momentum=None),
    ],
    ids=["caches", "weight_norm", "spectral_norm", "lstm", "cumulative statistics"],
)
def test_modules_that_keep_or_read_tensors_train_and_stay_usable(make):
    model = model_of(module := make())
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, Y, batch_size=5, shuffle=False, verbose=0)
    trained = model.layers[0].to_module().eval()
    for x, y in zip(torch.tensor(X).split(5), torch.tensor(Y).split(5), strict=True):
        if parameters := list(module.parameters()):
            loss = nn.functional.mse_loss(module(x), y)
            for each, slope in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                each.data -= 0.1 * slope
    wanted = module.eval()(torch.tensor(X)).detach().numpy()
    close(trained(torch.tensor(X)).detach().numpy(), wanted, 1e-5)
    close(model.predict(X, verbose=0), wanted, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(4),
        lambda: nn.BatchNorm1d(3),
        lambda: nn.InstanceNorm1d(3, affine=True),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    ],
    ids=["layer", "batch", "instance", "weight"],
)
def test_a_fused_norm_has_true_higher_derivatives(make, float64):
    module = make()

    def along_a_line():
        layer, x, v = mg.TorchLayer(module), tensor(X[:2], "float64"), tensor(Y[:2], "float64")
        layer(x)
        state = [each.value for each in layer.non_trainable_variables]

        def f(t):
            weights = [w + t * ops.cos(3 * w.value) for w in layer.trainable_variables]
            y, _ = layer.stateless_call(weights, state, x + t * v, training=True)
            return ops.sum(ops.sin(y + v))

        return f

    is_weight_norm = hasattr(module, "parametrizations")
    assert_nested_slopes(along_a_line, ["grad of grad of grad", "grad of jvp"], is_weight_norm)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [torch_network, lambda: Custom(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(4, 4))],
    ids=["network", "lstm"],
)
def test_a_tangent_is_the_transpose_of_the_gradient(make):
    layer, x, v = mg.TorchLayer(make()), tensor(X[:2]), tensor(Y[:2])
    slope = ops.sum(mg.vjp(layer, x)[1](x)[0] * v)
    close(ops.sum(mg.jvp(layer, (x,), (v,))[1] * x), numpy(slope), 1e-4)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_module_has_second_derivatives_in_each_mode(kind, training, float64):
    """On a GPU, cuDNN would move its weights, and has no backward in inference."""
    layer = mg.TorchLayer(kind(4, 2, batch_first=True))
    x, v = tensor(X[:2], "float64"), tensor(Y[:2], "float64")

    def f(t):
        return ops.sum(ops.sin(1 + 3 * layer(x + t * v, training=training)[0]))

    for nesting in ("grad", "grad of grad"):
        assert_slopes(with_derivatives(f, nesting))
    assert torch.backends.cudnn.enabled


def test_a_gru_can_be_mapped():
    layer = mg.TorchLayer(nn.GRU(4, 2, batch_first=True))
    wanted, slopes = mg.value_and_grad(lambda x: layer(x)[0])(X[:2])
    found, dx = mg.value_and_grad(mg.vmap(lambda row: layer(row[None])[0][0]))(X[:2])
    close(found, numpy(wanted))
    close(dx, numpy(slopes))


def test_a_transformer_takes_masks():
    block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    module = nn.TransformerEncoder(block, 1).eval()
    masks = {"mask": np.triu(np.ones((3, 3), bool), 1), "src_key_padding_mask": X[..., 0] > 9}
    masks["src_key_padding_mask"][::2, -1] = True
    layer = mg.TorchLayer(module)
    for names in (["mask"], ["src_key_padding_mask"], list(masks)):
        x = torch.tensor(X, requires_grad=True)
        y = module(x, **{name: torch.tensor(masks[name]) for name in names})[..., 0]
        call = functools.partial(layer, **{name: masks[name] for name in names})
        found, dx = mg.value_and_grad(lambda x, call=call: call(x)[..., 0])(X)
        close(found, y.detach().numpy(), 1e-5)
        close(dx, torch.autograd.grad(y.sum(), x)[0].numpy(), 1e-5)


def test_errors_name_the_parameter_or_the_line():
    with pytest.raises(ValueError, match=r"changes `parameters\['weight'\]` in place.*max_norm"):
        mg.TorchLayer(nn.Embedding(3, 2, max_norm=1))(np.int32([1]))

    def packed(self, x):
        lengths = (x[..., 0] < 9).sum(1).cpu()
        return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0]

    layer = mg.TorchLayer(module := Custom(packed, rnn=nn.GRU(4, 2)))
    if BACKEND == "torch":
        close(layer(X), module(torch.tensor(X)).detach().numpy())
    else:
        with pytest.raises(RuntimeError, match=r"reads the values.*pack_padded_sequence.*mask"):
            layer(X)
