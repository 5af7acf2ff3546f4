"""A GAN and MAML, written with multigrad, against the same methods written in plain torch."""

import multigrad as mg
import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from support import close, numpy, tensor
from sweeps import sweep_on
from torch.nn import functional

pytestmark = [pytest.mark.extras, pytest.mark.slow]
DATA = (
    np.random.default_rng(0).normal(size=(3, 4, 6, 2)).astype("float32")
)  # Steps, parts, rows and features.


def network(seed):
    random = np.random.default_rng(seed)
    hidden = [layers.Dense(3, use_bias=False), layers.BatchNormalization(momentum=0.9)]
    model = keras.Sequential(
        [keras.Input((2,)), *hidden, layers.Activation("tanh"), layers.Dense(2)]
    )
    for weight in model.trainable_weights:
        weight.assign(random.normal(size=weight.shape))
    return model


class InTorch:
    """A copy of such a network, in float64."""

    def __init__(self, model):
        arrays = (np.float64(numpy(each)) for each in model.trainable_weights)
        self.weights = [torch.tensor(x, requires_grad=True) for x in arrays]
        self.mean, self.variance = torch.zeros(3).double(), torch.ones(3).double()

    def __call__(self, x, weights=None):
        first, scale, shift, last, bias = weights or self.weights
        hidden = torch.as_tensor(x).double() @ first
        normalized = functional.batch_norm(
            hidden, self.mean, self.variance, scale, shift, True, 0.1, 1e-3
        )
        return normalized.tanh() @ last + bias

    def descend(self, gradients):
        with torch.no_grad():
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight -= 0.1 * gradient

    def require_equal(self, model):
        variables = [*model.trainable_weights, model.layers[1].moving_mean]
        for variable, wanted in zip(variables, [*self.weights, self.mean], strict=True):
            close(variable, wanted.detach().numpy(), 1e-4)


@pytest.mark.parametrize("compiled", [lambda f: f, mg.jit], ids=["eager", "jit"])
@sweep_on("jax", "eager")
def test_a_gan_that_takes_both_gradients_from_one_forward(compiled):
    generator, critic = models = network(1), network(2)
    optimizers, copies = [keras.optimizers.SGD(0.1) for _ in models], list(map(InTorch, models))

    def both_losses(noise, real):
        fake = critic(generator(noise, training=True), training=True)
        fooled = ops.mean(ops.softplus(-fake))
        return fooled, ops.mean(ops.softplus(fake) + ops.softplus(-critic(real, training=True)))

    @compiled
    def update(noise, real):
        _, pull = mg.vjp(both_losses, noise, real, wrt=models)
        optimizers[0].apply(pull((1.0, None))[0], generator.trainable_weights)
        optimizers[1].apply(pull((None, 1.0))[1], critic.trainable_weights)

    for noise, real, *_ in DATA:
        update(noise, real)
        fake = copies[1](copies[0](noise))
        losses = functional.softplus(-fake), functional.softplus(fake)
        losses = losses[0].mean(), (losses[1] + functional.softplus(-copies[1](real))).mean()
        pairs = zip(losses, copies, strict=True)
        gradients = [torch.autograd.grad(y, each.weights, retain_graph=True) for y, each in pairs]
        for each, gradient in zip(copies, gradients, strict=True):
            each.descend(gradient)
    for each, model in zip(copies, models, strict=True):
        each.require_equal(model)


@pytest.mark.parametrize("compiled", [lambda f: f, mg.jit], ids=["eager", "jit"])
@sweep_on("jax", "eager")
def test_second_order_maml_through_batch_normalization(compiled):
    copy, optimizer = InTorch(model := network(3)), keras.optimizers.SGD(0.1)
    loss, weights = mg.lift(lambda x, y: ops.mean((model(x, training=True) - y) ** 2), wrt=model)

    def after_two_steps(x, y, *query):
        def adapt(values, _):
            gradients = mg.grad(loss)(values, x, y)
            return [w - 0.05 * g for w, g in zip(values, gradients, strict=True)], None

        return loss(mg.scan(adapt, weights, length=2)[0], *query)

    @compiled
    def update(*task):
        optimizer.apply(mg.grad(after_two_steps, wrt=model)(*task), weights)

    for x, y, other_x, other_y in DATA:
        update(*map(tensor, (x, y, other_x, other_y)))
        values = copy.weights
        for _ in range(2):
            error = (copy(x, values) - torch.as_tensor(y)).square().mean()
            gradients = torch.autograd.grad(error, values, create_graph=True)
            values = [w - 0.05 * g for w, g in zip(values, gradients, strict=True)]
        error = (copy(other_x, values) - torch.as_tensor(other_y)).square().mean()
        copy.descend(torch.autograd.grad(error, copy.weights))
    copy.require_equal(model)
