"""A Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017) learns to draw digits.

Its `train_step` is written once, and runs on every backend.
"""

import argparse

import multigrad as mg
import keras
import numpy as np
from digits import load_digits
from keras import layers, ops
from matplotlib.figure import Figure

NOISE = 16  # How many random numbers make one image.


@keras.saving.register_keras_serializable("examples")
class GAN(mg.Model):
    def __init__(self, width=128, seed=0, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(seed)
        start = mg.random.Initializer(seed=self.seeds)
        # Nothing would train a bias before a normalization, nor one on the critic's score.
        hidden = {"units": width, "kernel_initializer": start}
        self.generator = keras.Sequential(
            [
                keras.Input((NOISE,)),
                layers.Dense(**hidden, use_bias=False),
                layers.BatchNormalization(momentum=0.9),
                layers.Activation("silu"),
                layers.Dense(**hidden, activation="silu"),
                layers.Dense(64, "sigmoid", kernel_initializer=start),
            ]
        )
        self.critic = keras.Sequential(
            [
                keras.Input((64,)),
                layers.Dense(**hidden, activation="silu"),
                layers.Dense(**hidden, activation="silu"),
                layers.Dense(1, use_bias=False, kernel_initializer=start),
            ]
        )
        self.distance = keras.metrics.Mean(name="distance")

    def compile(self, critic_optimizer, generator_optimizer, **kwargs):
        super().compile(**kwargs)
        self.critic_optimizer, self.generator_optimizer = critic_optimizer, generator_optimizer

    def fakes(self, count):
        return self.generator(mg.random.normal((count, NOISE), seed=self.seeds), training=True)

    def critic_loss(self, real, fake):
        distance = ops.mean(self.critic(real)) - ops.mean(self.critic(fake))
        between = real + mg.random.uniform((ops.shape(real)[0], 1), seed=self.seeds) * (fake - real)
        slopes = ops.sqrt(ops.sum(ops.square(mg.grad(self.critic)(between)), axis=1))
        return ops.mean(ops.square(slopes - 1)) - distance, distance

    def generator_loss(self, count):
        return -ops.mean(self.critic(self.fakes(count)))

    def train_step(self, real):
        count = ops.shape(real)[0]
        for _ in range(2):
            gradient_of_critic = mg.grad(self.critic_loss, has_aux=True, wrt=self.critic)
            gradients, distance = gradient_of_critic(real, self.fakes(count))
            self.critic_optimizer.apply(gradients, self.critic.trainable_weights)

        gradients = mg.grad(self.generator_loss, wrt=self.generator)(count)
        self.generator_optimizer.apply(gradients, self.generator.trainable_weights)
        self.distance.update_state(distance)
        return {"distance": self.distance.result()}


def adam():
    return keras.optimizers.Adam(2e-3, beta_1=0.5, beta_2=0.9, epsilon=1e-4)


def save_sheet(real, fake, path):
    figure = Figure(figsize=(8, 4.3), layout="constrained")
    for axes, title, images in zip(
        figure.subplots(1, 2), ("Real", "Generated"), (real, fake), strict=True
    ):
        padded = np.pad(images.reshape(10, 10, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
        axes.imshow(padded.transpose(0, 2, 1, 3).reshape(100, 100), cmap="gray_r")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=150)
    parser.add_argument("--plot", default="gan.png")
    args = parser.parse_args()

    (x, _), (x_test, _) = load_digits()
    gan = GAN()
    gan.compile(adam(), adam())
    gan.fit(x[:288], batch_size=96, shuffle=False, verbose=0)
    mg.testing.record("weights after three steps", gan.weights)  # For `multigrad compare`.
    gan.fit(x, batch_size=96, epochs=args.epochs, shuffle=False, verbose=2)

    fake = gan.generator.predict(mg.random.normal((100, NOISE), seed=1), verbose=0)
    for name, images in (("Generated", fake), ("Unseen real", x_test[:100])):
        nearest = np.linalg.norm(images[:, None] - x, axis=2).min(axis=1).mean()
        print(f"{name} images, distance to the nearest training image: {nearest:.2f}")
    save_sheet(x[:100], fake, args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
