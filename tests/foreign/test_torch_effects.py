"""Checkpoints, hooks, draws and state in a torch module, against a plain torch loop."""

import collections
import copy
import dataclasses
import functools

import multigrad as mg
import keras
import numpy as np
import pytest
import torch
from keras import ops
from sample_layers import Total
from support import BACKEND, close, compiled, numpy, tensor
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_cases import Custom, assert_same_weights, made, plain_losses

pytestmark = [] if BACKEND == "torch" else pytest.mark.extras
X, Y = np.random.default_rng(0).normal(size=(2, 40, 4)).astype("float32")


def assert_trains_as_in_torch(make, calls=1):
    layer, module = mg.TorchLayer(made(make)), made(make)
    h = inputs = keras.Input((4,))
    for _ in range(calls):
        h = layer(h)
    model = keras.Model(inputs, h)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, Y, batch_size=4, shuffle=False, verbose=0)

    def loss_of(x, y):
        return nn.functional.mse_loss(nn.Sequential(*[module] * calls)(x), y)

    plain_losses(module, loss_of, zip(np.split(X, 10), np.split(Y, 10), strict=True), 0.1)
    assert_same_weights(layer, module)
    return layer.to_module(), module


class ReadsItsModule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module):
        ctx.module = module
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.module.last.bias.detach() * (2 if ctx.module.training else 0), None


class Everything(nn.Module):
    def __init__(self, is_reentrant=False):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.run_block = lambda x: self.block(x)  # A copy of the module would not reach this one.
        self.is_reentrant = is_reentrant
        self.register_buffer("calls", torch.tensor(0))
        self.block[0].weight.register_hook(lambda gradient: gradient.tril())
        self.last.register_full_backward_hook(lambda _, inputs, __: (inputs[0] * 1.5,))

    def forward(self, x):
        self.calls.data += 1
        h = checkpoint(self.run_block, self.norm(self.first(x)), use_reentrant=self.is_reentrant)
        if h.requires_grad:
            h.register_hook(lambda dy: dy + 0.1 * self.first.bias.detach())
        return self.last(ReadsItsModule.apply(h, self))


@pytest.mark.parametrize(("is_reentrant", "calls"), [(False, 1), (True, 1), (False, 2)])
def test_checkpoints_hooks_and_statistics_train_as_in_torch(is_reentrant, calls):
    trained, _ = assert_trains_as_in_torch(lambda: Everything(is_reentrant).eval(), calls)
    assert trained.calls == 10 * calls


def counting(self, x):
    self.n += 1
    return self.linear(x) / self.n


def remembering(self, x):
    self.h = self.linear(x) + (0 if self.h is None else 0.5 * self.h.detach())
    return self.h


def starting(self, x):
    is_first, self.n = self.n == 0, 1
    return self.linear(x) * (3 if is_first else 1)


def halving(self, x):
    self.n += 1
    if self.n % 3 == 0:
        self.gain /= 2
    return self.linear(x) * self.gain


def test_state_that_moves_only_in_later_calls():
    assert_trains_as_in_torch(lambda: Custom(halving, linear=nn.Linear(4, 4), n=0, gain=1.0), 4)


def hooking_once(self, x):
    if not self.n:
        self.n = 1
        self.linear.register_forward_hook(lambda _, __, y: 2 * y)
    return self.linear(x)


def collecting(self, x):
    self.past.append(x.detach())
    return self.linear(x) / len(self.past)


@pytest.mark.parametrize(
    "function",
    [
        counting,
        remembering,
        starting,
        collecting,
        hooking_once,
        lambda self, x: self.linear(x) * torch.rand(4, generator=self.generator).to(x.device),
        lambda self, x: self.linear(x) * self.rng.random(),
        lambda self, x: self.linear(x) / self.held[0].add_(1).clone().to(x.device),
    ],
)
def test_state_outside_buffers_moves_as_in_torch(function):
    def make():
        state = {"n": 0, "h": None, "past": [], "held": [torch.zeros(1)]}
        generators = {
            "rng": np.random.default_rng(0),
            "generator": torch.Generator().manual_seed(0),
        }
        return Custom(function, linear=nn.Linear(4, 4), **state, **generators)

    ours, theirs = assert_trains_as_in_torch(make)
    assert (ours.n, len(ours.past), ours.held) == (theirs.n, len(theirs.past), theirs.held)


def test_calls_that_share_a_generator_keep_their_order():
    generator = torch.Generator().manual_seed(0)
    layer = mg.TorchLayer(Custom(lambda _, x: x[0, 0] * torch.rand((), generator=generator)))
    ones = ops.ones((256, 256))
    # The first call's input takes longest, and the second call's result is not used.
    calls = lambda x: [layer(x @ x @ x / 256**2), layer(x), layer(x)][::2]  # noqa: E731
    run = calls if BACKEND == "torch" else compiled(calls)
    wanted = torch.Generator().manual_seed(0)
    for _ in range(5):
        close(ops.stack(run(ones)), [torch.rand((), generator=wanted) for _ in range(3)][::2])


def test_dropout_in_a_checkpoint_has_the_gradient_of_the_value_returned(run):
    module = Custom(
        lambda self, x: checkpoint(self.drop, x * x, use_reentrant=False), drop=nn.Dropout()
    )
    layer = mg.TorchLayer(module, seed=0)
    slope = mg.value_and_grad(lambda x: layer(x, training=True))
    y, dx = run(slope, layer.variables)(ops.ones(64))
    assert set(numpy(y)) == {0, 2}
    close(dx, 2 * numpy(y))


@pytest.mark.slow
def test_maps_and_higher_derivatives_go_through_a_checkpoint():
    def make(is_reentrant=False):
        def forward(self, x):
            return checkpoint(lambda x: self.linear(x).sin(), x, use_reentrant=is_reentrant)

        layer = mg.TorchLayer(Custom(forward, linear=nn.Linear(2, 2, bias=False)))
        layer.set_weights([np.diag([2.0, 3.0])])
        return layer

    layer, x, w = make(), X[:3, :2], np.float32([2, 3])
    close(mg.grad(mg.grad(layer))(x), -(w**2) * np.sin(w * x), 1e-5)
    close(mg.jvp(layer, (x,), (np.ones_like(x),))[1], w * np.cos(w * x), 1e-5)
    close(mg.vmap(mg.grad(layer))(x), w * np.cos(w * x), 1e-5)
    close(mg.grad(mg.vmap(layer))(x), w * np.cos(w * x), 1e-5)
    close(mg.jacobian(make(True), mode="reverse")(x[0]), np.diag(w * np.cos(w * x[0])), 1e-5)
    with pytest.raises(NotImplementedError, match="use_reentrant=False"):
        mg.grad(mg.grad(make(True)))(x)


def clipped():
    module = nn.Linear(4, 4)
    module.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    return module


def test_a_hook_that_clips_is_right_once_and_refused_twice():
    assert_trains_as_in_torch(clipped)
    with pytest.raises(ValueError, match=r"hook on the parameter 'weight' is not linear"):
        assert_trains_as_in_torch(clipped, calls=2)


def replacing(self, x):
    self.linear.weight.data = self.linear.weight.data.renorm(2, 0, 0.1)
    return self.linear(x)


def clamping(self, x):
    self.linear.weight.data.clamp_(-0.1, 0.1)
    return self.linear(x)


def writing_back(self, x):
    y = self.linear(x)
    if y.requires_grad:
        y.register_hook(lambda dy: self.norm.add_(dy.norm()) * 0 + dy)
    return y


def leaving_a_graph(self, x):
    self.h = self.linear(x) + (0 if self.h is None else self.h)
    return self.h


def accumulating():
    module = nn.Linear(4, 4)
    module.bias.register_post_accumulate_grad_hook(print)
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (replacing, r"replaces its parameter 'linear\.weight'.*constraint"),
        (clamping, r"changes `parameters\['linear\.weight'\]` in place.*constraint"),
        (writing_back, "buffer 'norm' in the backward"),
        (leaving_a_graph, "closes over"),
        (accumulating, "hook that runs after the `grad` of 'bias'"),
    ],
)
def test_what_keras_would_drop_is_refused_and_loses_nothing(make, message):
    attributes = {"linear": nn.Linear(4, 4), "norm": torch.zeros(()), "h": None}
    layer = mg.TorchLayer(make() if make is accumulating else Custom(make, **attributes))
    before = copy.deepcopy(layer.get_weights())
    with pytest.raises(mg.Refusal, match=message):
        inputs = keras.Input((4,))
        model = keras.Model(inputs, layer(inputs) + layer(inputs))
        model.compile("sgd", "mse")
        model.fit(X, Y, verbose=0)
    for old, new in zip(before, layer.get_weights(), strict=True):
        close(new, old, 0)


def test_a_failed_step_with_effects_does_not_fail_the_next():
    """On a GPU, JAX would keep the error in the token that orders such calls."""
    test_what_keras_would_drop_is_refused_and_loses_nothing(leaving_a_graph, "closes over")
    assert_trains_as_in_torch(lambda: Custom(counting, linear=nn.Linear(4, 4), n=0))


def test_a_hook_sees_each_real_call_and_no_other():
    module, seen = nn.Linear(4, 2), []
    module.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0]))
    keras.Sequential([keras.Input((4,)), mg.TorchLayer(module)]).predict(X, 20, verbose=0)
    close(torch.cat(seen).cpu().numpy(), X, 0)


def test_harmless_modules_are_not_refused():
    with torch.inference_mode():
        norm = nn.BatchNorm1d(4, affine=False)
        close(mg.TorchLayer(nn.BatchNorm1d(4))(X), X, 1e-4)
    close(mg.TorchLayer(norm)(X, training=True), (X - X.mean(0)) / X.std(0), 1e-4)
    close(mg.vmap(mg.TorchLayer(nn.RReLU(0.1, 0.3)))(X), np.where(X > 0, X, 0.2 * X))
    layer = mg.TorchLayer(Custom(lambda self, x: x * len(self.heads), heads={7, 15}))
    close(mg.grad(mg.vmap(layer))(X), np.full_like(X, 2))


def test_plain_keywords_in_a_functional_model(tmp_path):
    class Options(nn.Module):
        def forward(self, x, *, flip, times, mode, axes):
            return getattr(torch, mode)(x.flip(axes) if flip is True else x).repeat(1, times)

    inputs, layer = keras.Input((4,)), mg.TorchLayer(Options(), name="options")
    model = keras.Model(inputs, layer(inputs, flip=True, times=2, mode="sin", axes=[1]))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(
        tmp_path / "model.keras", custom_objects={"options": Options()}
    )
    close(loaded.predict(X, verbose=0), np.tile(np.sin(X[:, ::-1]), 2))


def test_none_is_passed_or_named():
    layer, x = mg.TorchLayer(nn.MultiheadAttention(4, 1)), tensor(X)
    assert layer(x, x, x, need_weights=False)[1] is None
    with pytest.raises(ValueError, match=r"returns `None` as `output\[1\]`"):
        layer(*[keras.Input((4,))] * 3, need_weights=False)


@dataclasses.dataclass
class Halves:
    low: torch.Tensor
    high: torch.Tensor
    absent: None = None


def test_a_record_is_read_by_attribute_and_takes_a_dict_of_losses():
    module = Custom(lambda self, x: Halves(*self.linear(x).chunk(2, 1)), linear=nn.Linear(4, 4))
    model = keras.Sequential([keras.Input((4,)), mg.TorchLayer(module)])
    wanted = module(torch.tensor(X))
    close(model.predict(X, verbose=0).high, wanted.high.detach().numpy())
    model.compile("sgd", {"low": "mse", "high": "mae"}, loss_weights={"low": 1.0, "high": 2.0})
    loss = model.fit(X, {"low": Y[:, :2], "high": Y[:, 2:]}, 40, verbose=0).history["loss"][0]
    low, high = wanted.low.detach().numpy() - Y[:, :2], wanted.high.detach().numpy() - Y[:, 2:]
    close(loss, np.mean(low**2) + 2 * np.mean(abs(high)), 1e-5)


def test_a_trace_leaves_queues_sets_caches_and_the_generator_as_they_were():
    recent, seen, noise = collections.deque([1, 2], 2), set(), functools.cache(torch.randn)

    def forward(_, x):
        recent.append(x), seen.add(x), torch.manual_seed(5)
        return x + noise(4).to(x.device)

    before = torch.get_rng_state()
    model = keras.Sequential([keras.Input((4,)), mg.TorchLayer(Custom(forward))])
    assert list(recent) == [1, 2] and not seen and torch.equal(before, torch.get_rng_state())
    close(model(X), X + noise(4).numpy())


def test_a_backward_may_keep_its_gradient_as_an_array():
    def forward(self, x):
        if (y := self.linear(x)).requires_grad:
            y.register_hook(lambda dy: log.append(dy.cpu().numpy()))
        return y

    log, layer = [], mg.TorchLayer(Custom(forward, linear=nn.Linear(4, 4)))
    model = keras.Sequential([keras.Input((4,)), layer])
    model.compile("sgd", lambda target, y: ops.sum(target * y))
    model.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    close(np.concatenate(log), Y, 0)


def test_draws_follow_the_seed_in_inference_and_after_a_switch():
    def sample(self, x):
        if self.is_on and torch.rand(()) < 2:  # As LayerDrop decides.
            return torch.distributions.Normal(x, 1.0).rsample()
        return x

    layer, x = mg.TorchLayer(module := Custom(sample, is_on=False), seed=3), tensor(X)
    close(layer(x), X)
    module.is_on = True
    first, second = numpy(layer(x)), numpy(layer(x))
    close(mg.TorchLayer(module, seed=3)(x), first, 0)
    assert 0.7 < np.std(first - X) < 1.3 and (first != second).all()


def test_a_module_may_differentiate_by_its_input():
    def forward(self, x):
        x.requires_grad = True
        with torch.enable_grad():
            return torch.autograd.grad(self.linear(x).sum(), x, create_graph=True)[0]

    assert_trains_as_in_torch(lambda: Custom(forward, linear=nn.Linear(4, 4, bias=False)))


@pytest.mark.parametrize("by_hook", [False, True])
@pytest.mark.parametrize("base", [keras.Model, mg.Model])
def test_a_loss_on_a_tensor_that_the_module_left_is_refused(base, by_hook):
    def forward(self, x):
        self.penalty = self.linear(x).square().mean()
        return self.linear(x)

    module, found = Custom(forward, linear=nn.Linear(4, 4)), {"y": torch.zeros(())}
    module.penalty = torch.zeros(())
    module.linear.register_forward_hook(lambda _, __, y: found.update(y=y.square().mean()))

    class Penalized(base):
        def __init__(self):
            super().__init__()
            self.inner = mg.TorchLayer(module)

    def by_attribute(self, x):
        return self.inner(x) + ops.convert_to_tensor(module.penalty)

    Penalized.call = (lambda self, x: self.inner(x) + found["y"]) if by_hook else by_attribute
    model = Penalized()
    model.compile("sgd", "mse")
    with pytest.raises((mg.Refusal, RuntimeError), match=r"Only results carry.*so return it"):
        model.fit(X, Y, verbose=0)


def test_code_that_raises_leaves_the_state_of_the_last_good_step():
    root = mg.foreign_op("torch")(lambda x: torch.linalg.cholesky(x[..., None])[..., 0])
    model = keras.Sequential([keras.Input((1,)), total := Total(streams=1), mg.OpLayer(root)])
    model.compile(keras.optimizers.SGD(), "mse")
    x = np.float32([[1], [1], [-5]])
    with pytest.raises(Exception, match="positive-definite"):
        model.fit(x, x, batch_size=1, shuffle=False, verbose=0)
    close(total.state, [[2]])
