"""A GAN's step in an `mg.Model`, against the same step written for the backend in Keras's own way."""

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, race, report, training_steps
from keras import layers, ops

# The width of the images and of the hidden layers, and the batch size.
SIZES = {"small": (64, 64, 32), "large": (784, 512, 128)}
NOISE = 16


class Parts:
    """The networks and losses of a Wasserstein GAN with a gradient penalty, which all peers share."""

    def __init__(self, pixels, width):
        super().__init__()
        hidden = [layers.Dense(width), layers.BatchNormalization(), layers.Activation("silu")]
        self.generator = keras.Sequential([keras.Input((NOISE,)), *hidden, layers.Dense(pixels)])
        self.critic = keras.Sequential(
            [keras.Input((pixels,)), layers.Dense(width, "silu"), layers.Dense(1, use_bias=False)]
        )
        self.first, self.second = keras.optimizers.Adam(), keras.optimizers.Adam()
        self.traces, self.built = [], True

    def fake(self, real):
        return self.generator(real[:, :NOISE], training=True)

    def critic_loss(self, real, fake, gradient_of_critic):
        slopes = ops.sqrt(ops.sum(gradient_of_critic((real + fake) / 2) ** 2, axis=1))
        return (
            ops.mean(self.critic(fake)) - ops.mean(self.critic(real)) + ops.mean((slopes - 1) ** 2)
        )

    def generator_loss(self, real):
        return -ops.mean(self.critic(self.fake(real)))


class Portable(Parts, mg.Model):
    def train_step(self, data):
        self.traces.append(1)
        real = data[0]
        both = mg.value_and_grad(self.critic_loss, wrt=self.critic)
        loss, gradients = both(real, self.fake(real), mg.grad(self.critic))
        self.first.apply(gradients, self.critic.trainable_weights)
        gradients = mg.grad(self.generator_loss, wrt=self.generator)(real)
        self.second.apply(gradients, self.generator.trainable_weights)
        return {"loss": loss}


class ByHand(Parts, keras.Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.first.build(self.critic.trainable_weights)
        self.second.build(self.generator.trainable_weights)
        if BACKEND == "jax":  # Only then does Keras carry them through a step.
            self.optimizer_state = [*self.first.variables, *self.second.variables]

    def train_step(self, *args):
        return getattr(self, f"step_on_{BACKEND}")(*args)

    def step_on_tensorflow(self, data):
        import tensorflow as tf

        def gradient_of_critic(x):
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = self.critic(x)
            return inner.gradient(y, x)

        real, fake = data[0], self.fake(data[0])
        with tf.GradientTape() as tape:
            loss = self.critic_loss(real, fake, gradient_of_critic)
        self.first.apply(tape.gradient(loss, self.critic.trainable_weights))
        with tf.GradientTape() as tape:
            other = self.generator_loss(real)
        self.second.apply(tape.gradient(other, self.generator.trainable_weights))
        return {"loss": loss}

    def step_on_torch(self, data):
        import torch

        def gradient_of_critic(x):
            return torch.autograd.grad(self.critic(x.requires_grad_()).sum(), x, create_graph=True)[
                0
            ]

        def descend(loss, optimizer, network):
            gradients = torch.autograd.grad(
                loss, [each.value for each in network.trainable_weights]
            )
            with torch.no_grad():
                optimizer.apply(gradients, network.trainable_weights)

        with torch.no_grad():
            real, fake = data[0], self.fake(data[0])
        descend(loss := self.critic_loss(real, fake, gradient_of_critic), self.first, self.critic)
        descend(self.generator_loss(real), self.second, self.generator)
        return {"loss": loss}

    def step_on_jax(self, state, data):
        import jax

        variables = [*self.trainable_variables, *self.non_trainable_variables]
        values = dict(zip(map(id, variables), [*state[0], *state[1]], strict=True))

        def run(function, changed=()):
            now = values | dict(changed)
            with keras.StatelessScope([(each, now[id(each)]) for each in variables]) as scope:
                return function(), scope.state_mapping

        def descend(function, optimizer, network):
            ids = list(map(id, network.trainable_weights))
            both = jax.value_and_grad(
                lambda w: run(function, zip(ids, w, strict=True)), has_aux=True
            )
            (loss, new), gradients = both([values[key] for key in ids])
            values.update(new)
            values.update(run(lambda: optimizer.apply(gradients))[1])
            return loss

        fake, values = run(lambda: self.fake(data[0]))
        slope = jax.grad(lambda x: self.critic(x).sum())
        loss = descend(lambda: self.critic_loss(data[0], fake, slope), self.first, self.critic)
        descend(lambda: self.generator_loss(data[0]), self.second, self.generator)
        new = [values[id(each)] for each in variables]
        return {"loss": loss}, (new[: len(state[0])], new[len(state[0]) :], *state[2:])

    def call(self, x):  # Keras builds the model by calling it.
        return self.critic(x)


def main():
    for size, (pixels, width, rows) in SIZES.items():
        x = np.random.default_rng(0).uniform(size=(rows, pixels)).astype("float32")
        models, losses = [Portable(pixels, width), ByHand(pixels, width)], []
        for name in ("generator", "critic"):
            getattr(models[1], name).set_weights(getattr(models[0], name).get_weights())
        for model in models:
            model.compile("sgd")
            losses.append([model.train_on_batch(x, x) for _ in range(2)])
        np.testing.assert_allclose(*losses, rtol=1e-3)  # They are the same step.
        contenders = {index: training_steps(model, x, x) for index, model in enumerate(models)}
        contenders[0]()
        traces = len(models[0].traces)
        seconds = race(contenders)
        report(
            f"GAN step, {size} / by hand",
            *seconds.values(),
            at_most={"small": 1.15, "large": 1.1}[size] if BACKEND == "torch" else 1.05,
        )
        if BACKEND != "torch":
            print(f"{BACKEND:<11}  retraces: {len(models[0].traces) - traces}")


if __name__ == "__main__":
    main()
