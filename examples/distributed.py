"""An op, a stateful layer and L-BFGS on two CPU replicas, against the same run on one device.

KERAS_BACKEND=jax python examples/distributed.py
"""

import multigrad as mg
import keras
import numpy as np
from keras import ops
from two_replicas import Replica, split_the_cpu, two_replicas


class PeakScaling(mg.StatefulLayer):
    """Divides by the largest value so far, which no replica could tell from its own rows."""

    def initial_state(self, input_shape):
        return ops.ones(input_shape[1:])

    def step(self, state, x):
        peak = ops.maximum(state, ops.max(ops.abs(x), axis=0))
        return x / peak, peak


class Momentum(mg.FlatOptimizer):
    def initial_state(self, x):
        return ops.zeros_like(x)

    def step(self, state, x, g, learning_rate):
        v = 0.9 * state - learning_rate * g
        return x + v, v


def train(replica, x, y):
    first, second = (mg.random.Initializer(seed=seed) for seed in (1, 2))
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            PeakScaling(),
            keras.layers.Dense(16, "tanh", kernel_initializer=first),
            mg.OpLayer(mg.ops.block_relu.with_options(block_size=4)),
            keras.layers.Dense(1, kernel_initializer=second),
        ]
    )
    model.compile(Momentum(0.05, global_clipnorm=1.0), "mse")
    replica.fit(model, x, y, batch_size=32, epochs=3)

    model.compile(mg.optimizers.LBFGS(), "mse")
    own = replica.own(x, len(x)), replica.own(y, len(y))
    result = mg.fit_full_batch(model, *own, max_iterations=3, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()]), result.fun


def main():
    split_the_cpu()
    x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
    y = np.sin(x[:, :1]) + 0.5 * x[:, 1:2]
    expected, _ = train(Replica(), x, y)
    with two_replicas() as replica:
        weights, loss = train(replica, x, y)
    if replica.rank == 0:
        mg.testing.record("weights", weights)  # For `multigrad compare`.
        print(f"Loss on two {keras.config.backend()} replicas: {loss:.4f}")
        print(f"Largest difference from one device: {np.abs(weights - expected).max():.1e}")
        np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-5)


if __name__ == "__main__":
    main()
