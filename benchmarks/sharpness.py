"""A step of `SAM` in plain `fit`, against the same step written for the backend in Keras's own way.

The peers do the same work: both evaluations see one dropout mask, and the statistics advance once.
"""

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, race, report, training_steps
from keras import layers

# The width of the inputs and of the hidden layers, and the batch size.
SIZES = {"small": (64, 64, 32), "large": (784, 1024, 256)}
RHO = 0.05


class ByHand(keras.Model):
    def train_step(self, *args):
        return getattr(self, f"step_on_{BACKEND}")(*args)

    def step_on_jax(self, state, data):
        import jax

        (weights, others, slots, totals), (x, y) = state, data[:2]
        both = jax.value_and_grad(self.compute_loss_and_updates, has_aux=True)
        rest = others, totals, x, y, None, True, slots
        (_, (loss, y_pred, others, totals)), gradients = both(weights, *rest)
        stride = RHO / jax.numpy.sqrt(sum((g * g).sum() for g in gradients))
        _, gradients = both(
            [w + stride * g for w, g in zip(weights, gradients, strict=True)], *rest
        )
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        logs, totals = self._update_metrics_variables(totals, loss, x, y, y_pred, None)
        return logs, (weights, others, slots, totals)

    def step_on_tensorflow(self, data):
        import tensorflow as tf

        (x, y), weights = data[:2], [each.value for each in self.trainable_weights]
        others = [each.value for each in self.non_trainable_variables]

        def evaluate():
            with tf.GradientTape() as tape:
                loss = self.compute_loss(x, y, y_pred := self(x, training=True))
            return loss, y_pred, tape.gradient(loss, weights)

        def assign(variables, values):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

        start, before = list(map(tf.identity, weights)), list(map(tf.identity, others))
        loss, y_pred, gradients = evaluate()
        after, stride = list(map(tf.identity, others)), RHO / tf.linalg.global_norm(gradients)
        assign(weights, [w + stride * g for w, g in zip(start, gradients, strict=True)])
        assign(others, before)
        gradients = evaluate()[2]
        assign(weights + others, start + after)
        self.optimizer.apply(gradients, self.trainable_weights)
        self._loss_tracker.update_state(loss, sample_weight=tf.shape(x)[0])
        return self.compute_metrics(x, y, y_pred)

    def step_on_torch(self, data):
        import torch

        (x, y), weights = data[:2], [each.value for each in self.trainable_weights]
        others = [each.value for each in self.non_trainable_variables]
        drawer = torch.cuda if weights[0].is_cuda else torch  # Dropout draws on the device.

        def evaluate():
            with torch.enable_grad():
                loss = self.compute_loss(x, y, y_pred := self(x, training=True))
            return loss, y_pred, torch.autograd.grad(loss, weights)

        with torch.no_grad():
            start, random = [each.clone() for each in weights + others], drawer.get_rng_state()
            loss, y_pred, gradients = evaluate()
            after, norm = (
                [each.clone() for each in others],
                torch.nn.utils.get_total_norm(gradients),
            )
            torch._foreach_add_(weights, torch._foreach_mul(gradients, RHO / norm))
            torch._foreach_copy_(others, start[len(weights) :])
            drawer.set_rng_state(random)
            gradients = evaluate()[2]
            torch._foreach_copy_(weights + others, start[: len(weights)] + after)
            self.optimizer.apply(gradients, self.trainable_weights)
            self._loss_tracker.update_state(loss, sample_weight=len(x))
            return self.compute_metrics(x, y, y_pred)


def model_of(kind, optimizer, inputs, width):
    keras.utils.set_random_seed(0)
    h = x = keras.Input((inputs,))
    for _ in range(2):
        h = layers.BatchNormalization()(layers.Dense(width, use_bias=False)(h))
        h = layers.Dropout(0.1)(layers.Activation("silu")(h))
    model = kind(x, layers.Dense(10)(h))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def contenders(inputs, width, rows):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(rows, inputs)).astype("float32"), random.integers(0, 10, rows)
    steps, weights = {}, []
    for kind in (keras.Model, ByHand):
        optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
        if kind is keras.Model:
            optimizer = mg.optimizers.SAM(optimizer, RHO)
        model = model_of(kind, optimizer, inputs, width)
        model.train_on_batch(x, y)
        weights.append(np.concatenate([each.ravel() for each in model.get_weights()]))
        steps[kind] = training_steps(model, x, y)
    np.testing.assert_allclose(*weights, atol=1e-5)
    return steps


def main():
    for size, sizes in SIZES.items():
        ours, theirs = race(contenders(*sizes)).values()
        title = f"SAM / by hand, {size} ({np.median(theirs) / 2 * 1e3:.2f} ms a step)"
        report(title, ours, theirs, at_most=1.1)


if __name__ == "__main__":
    main()
