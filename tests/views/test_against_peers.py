"""Explanations against Captum's, and parametrizations against torch's, on a twin written in plain torch."""

import multigrad as mg
import keras
import numpy as np
import pytest
import torch
from captum import attr
from keras import layers, ops
from support import close, numpy
from sweeps import sweep_on
from torch import nn
from torch.nn.utils import parametrizations, prune

pytestmark = [pytest.mark.extras, pytest.mark.slow]
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(3, 8, 8, 2)).astype("float32")
CHANNELS_FIRST, CLASSES = torch.tensor(IMAGES).permute(0, 3, 1, 2), [2, 0, 1]


class Residual(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = (
            layers.Conv2D(4, 3, padding="same"),
            layers.BatchNormalization(epsilon=1e-5),
        )

    def call(self, x):
        return ops.relu(x + self.norm(self.conv(x)))


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2))
        self.conv, self.norm, self.relu = (
            nn.Conv2d(4, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
        )
        self.dense = nn.Linear(36, 3)

    def forward(self, x):
        x = self.stem(x)
        x = self.relu(x + self.norm(self.conv(x)))
        return self.dense(x.permute(0, 2, 3, 1).flatten(1))

    def kernel_layers(self):
        return self.stem[0], self.conv, self.dense


def as_in_keras(weight):
    return (
        weight.detach().permute(*range(2, weight.ndim), *range(min(weight.ndim, 2))[::-1]).numpy()
    )


@pytest.fixture
def pair():
    torch.manual_seed(0)
    twin = Twin().eval()
    twin.norm.running_mean.normal_()
    twin.norm.running_var.uniform_(0.5, 2)
    twin.dense.weight.data *= 10  # So that the tolerance is small beside each map.
    stem = [layers.Conv2D(4, 3, activation="relu"), layers.MaxPooling2D()]
    model = keras.Sequential(
        [keras.Input((8, 8, 2)), *stem, Residual(), layers.Flatten(), layers.Dense(3)]
    )
    model.set_weights(
        [as_in_keras(x) for name, x in twin.state_dict().items() if "num_" not in name]
    )
    close(model(IMAGES), twin(CHANNELS_FIRST).detach().numpy(), 1e-5)
    return model, twin


def same(ours, theirs):
    assert theirs.abs().max() > 0.05
    np.testing.assert_allclose(numpy(ours), theirs.detach().numpy(), rtol=0, atol=1e-5)


@sweep_on("jax")
def test_grad_cam(pair):
    model, twin = pair
    for layer, module in [(model.layers[2], twin.relu), (model.layers[2].conv, twin.conv)]:
        theirs = attr.LayerGradCam(twin, module).attribute(
            CHANNELS_FIRST, CLASSES, relu_attributions=True
        )
        same(mg.explain.grad_cam(model, IMAGES, layer, CLASSES), theirs[:, 0])


def test_integrated_gradients(pair):
    model, twin = pair
    top = twin(CHANNELS_FIRST).argmax(1)
    theirs = attr.IntegratedGradients(twin).attribute(CHANNELS_FIRST, 0.25, top)
    same(mg.explain.integrated_gradients(model, IMAGES, baseline=0.25), theirs.permute(0, 2, 3, 1))


@pytest.mark.filterwarnings("ignore:Setting backward hooks", "ignore:Input Tensor 0")
def test_guided_backprop(pair):
    model, twin = pair
    theirs = attr.GuidedBackprop(twin).attribute(CHANNELS_FIRST.clone(), CLASSES)
    same(mg.explain.guided_backprop(model, IMAGES, CLASSES), theirs.permute(0, 2, 3, 1))


@sweep_on("jax")
def test_integrated_gradients_by_the_embedding_of_an_lstm():
    torch.manual_seed(0)
    table, lstm = nn.Embedding(5, 2), nn.LSTM(2, 3, bias=False, batch_first=True)
    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), layers.Embedding(5, 2), layers.LSTM(3, use_bias=False)]
    )
    model.set_weights([table.weight.detach().numpy(), *map(as_in_keras, lstm.parameters())])
    tokens = np.array([[1, 4, 2], [3, 3, 0]])
    method = attr.LayerIntegratedGradients(lambda x: lstm(table(x))[0][:, -1], table)
    theirs = method.attribute(torch.tensor(tokens), 0, 1, n_steps=5)
    same(mg.explain.integrated_gradients(model, tokens, 1, steps=5, layer=model.layers[0]), theirs)


def train_both(view, twin, before_step=lambda step: None):
    """Three steps with momentum, and frozen statistics. Then the weights that the layers read must agree."""
    view.original.layers[2].norm.trainable = False
    twin.norm.requires_grad_(False)
    view.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse")
    optimizer = torch.optim.SGD(twin.parameters(), 0.01, momentum=0.5)
    for step in range(3):
        before_step(step)
        view.train_on_batch(IMAGES, np.eye(3))
        optimizer.zero_grad()
        nn.functional.mse_loss(twin(CHANNELS_FIRST), torch.eye(3)).backward()
        optimizer.step()
    same(view(IMAGES), twin(CHANNELS_FIRST))
    kernels = [each for each in view.bake().weights if each.name == "kernel"]
    for kernel, module in zip(kernels, twin.kernel_layers(), strict=True):
        close(kernel, as_in_keras(module.weight), 1e-5)


@sweep_on("jax")
def test_pruning_at_once(pair):
    model, twin = pair
    for module in twin.kernel_layers():
        prune.l1_unstructured(module, "weight", 0.7)
    train_both(mg.rewrite(model, weights={"*/kernel": mg.parametrizations.Prune(0.7)}), twin)


def test_pruning_in_steps(pair):
    model, twin = pair
    for module in twin.kernel_layers():
        prune.identity(module, "weight")

    def prune_more(step):
        twin(CHANNELS_FIRST)  # torch ranks the weights of the last forward pass.
        for module in twin.kernel_layers():
            zeros = round(0.8 * (1 - (1 - (step + 1) / 3) ** 3) * module.weight.numel())
            prune.l1_unstructured(module, "weight", zeros - int((module.weight_mask == 0).sum()))

    view = mg.rewrite(model, weights={"*/kernel": mg.parametrizations.Prune(0.8, steps=3)})
    train_both(view, twin, prune_more)


def test_weight_normalization(pair):
    model, twin = pair
    for module in twin.kernel_layers():
        parametrizations.weight_norm(module)
    train_both(mg.rewrite(model, weights={"*/kernel": mg.parametrizations.WeightNorm()}), twin)
