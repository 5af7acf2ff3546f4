"""The step of DP-SGD (Abadi et al., 2016) on digits: clip each example's gradient, then add noise.

It shows the mechanism, and claims no privacy guarantee. That would need Poisson-sampled batches, an
accountant for ε, and noise from a secret, secure generator. Here the batches are fixed and the seed
is public, which is what makes the run the same on every backend.
"""

import argparse

import multigrad as mg
import keras
from digits import load_digits
from keras import layers, ops


@keras.saving.register_keras_serializable("examples")
class ClippedAndNoised(mg.Model):
    def __init__(self, clip_norm=1.0, noise_multiplier=1.0, seed=0, **kwargs):
        super().__init__(**kwargs)
        self.clip_norm, self.noise_multiplier = clip_norm, noise_multiplier
        self.seeds = keras.random.SeedGenerator(seed)
        start = mg.random.Initializer(seed=self.seeds)
        self.net = keras.Sequential(
            [
                keras.Input((64,)),
                layers.Dense(32, "tanh", kernel_initializer=start),
                layers.Dense(10, "softmax", kernel_initializer=start),
            ]
        )
        self.clipped = keras.metrics.Mean(name="share_clipped")

    def call(self, x):
        return self.net(x)

    def clipped_gradient(self, image, label):
        """Written for one example."""
        gradients = mg.grad(lambda: self.loss(label[None], self(image[None])), wrt=self)()
        norm = ops.sqrt(sum(ops.sum(ops.square(each)) for each in gradients))
        shrink = self.clip_norm / ops.maximum(norm, self.clip_norm)
        return [shrink * each for each in gradients], ops.cast(shrink < 1, "float32")

    def train_step(self, data):
        x, y = data
        per_example, was_clipped = mg.vmap(self.clipped_gradient)(x, y)
        stddev, count = self.noise_multiplier * self.clip_norm, ops.cast(ops.shape(x)[0], "float32")
        gradients = [
            (ops.sum(each, axis=0) + mg.random.normal(each.shape[1:], 0, stddev, seed=self.seeds))
            / count
            for each in per_example
        ]
        self.optimizer.apply(gradients, self.trainable_weights)
        self.clipped.update_state(was_clipped)
        return {"share_clipped": self.clipped.result()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--clip-norm", type=float, default=1.0)
    parser.add_argument("--noise", type=float, default=1.0, help="in units of the clipping norm")
    args = parser.parse_args()

    (x, y), (x_test, y_test) = load_digits()
    model = ClippedAndNoised(args.clip_norm, args.noise)
    model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy())
    model.fit(x, y, batch_size=96, epochs=args.epochs, shuffle=False, verbose=2)
    mg.testing.record("weights", model.trainable_weights)  # For `multigrad compare`.
    accuracy = (model.predict(x_test, verbose=0).argmax(1) == y_test).mean()
    print(f"Test accuracy: {100 * accuracy:.1f}%")


if __name__ == "__main__":
    main()
