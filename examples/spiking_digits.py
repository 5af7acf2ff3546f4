"""Leaky integrate-and-fire neurons with learned thresholds classify digits.

The neuron is a stateful layer for one time step. `mg.Recurrent` runs it through time, with gradients.
"""

import argparse

import multigrad as mg
import keras
import numpy as np
from digits import load_digits
from keras import layers, ops
from matplotlib.figure import Figure

STEPS = 20


@keras.saving.register_keras_serializable("examples")
class LeakyNeurons(mg.StatefulLayer):
    """Each neuron sums its input and leaks. Above its threshold it fires, and loses that much."""

    def __init__(self, decay=0.9, **kwargs):
        super().__init__(**kwargs)
        self.decay = decay

    def build(self, input_shape):
        self.threshold = self.add_weight(input_shape[1:], "ones", constraint=mg.Bounds(0.1))

    def initial_state(self, input_shape):
        return ops.zeros(input_shape[1:])

    def step(self, state, x):
        voltage = self.decay * state + x
        spikes = mg.ops.spike(
            voltage - self.threshold, threshold=0.0, surrogate="arctan", width=0.5
        )
        return spikes, voltage - spikes * self.threshold


def spike_trains(images):
    """A pixel fires at each step with a chance equal to its darkness."""
    draws = np.random.default_rng(0).uniform(size=(len(images), STEPS, 64))
    return np.float32(draws < images[:, None])


def plot(images, labels, trains, spikes, chances, path):
    """One row per image: its spikes, the neurons' spikes, and the verdict as those come in."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    grid = figure.subplots(len(images), 4, width_ratios=[1, 2, 2, 2], sharex="col")
    steps = np.arange(1, STEPS + 1)
    for row, (picture, pixels, neurons, verdict) in enumerate(grid):
        picture.imshow(images[row].reshape(8, 8), cmap="gray_r")
        picture.set(xticks=[], yticks=[], ylabel=f"Label {labels[row]}")
        for axes, raster, name in (
            (pixels, trains[row], "Pixel"),
            (neurons, spikes[row], "Neuron"),
        ):
            axes.pcolormesh(steps, np.arange(raster.shape[1]), raster.T, cmap="gray_r")
            axes.set(ylabel=name)
        verdict.plot(steps, chances[row], color="lightgray")
        verdict.plot(steps, chances[row, :, labels[row]], color="C0", linewidth=2)
        verdict.set(ylabel="Probability", ylim=(-0.05, 1.05))
    titles = "Test image", "Input spikes", "The neurons' spikes", "Verdict (label in blue)"
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set(title=title)
    for axes in grid[-1, 1:]:
        axes.set(xlabel="Time step", xticks=[1, 5, 10, 15, 20])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--plot", default="spiking_digits.png")
    args = parser.parse_args()

    (images, y), (test_images, y_test) = load_digits()
    x, x_test = spike_trains(images), spike_trains(test_images)
    start, neurons = mg.random.Initializer(seed=keras.random.SeedGenerator(0)), LeakyNeurons()
    trains = keras.Input((None, 64))
    spikes = mg.Recurrent(neurons)(layers.Dense(96, kernel_initializer=start)(trains))
    rates = layers.GlobalAveragePooling1D()(spikes)
    model = keras.Model(trains, layers.Dense(10, "softmax", kernel_initializer=start)(rates))
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")

    first = mg.grad(lambda: ops.mean(model(x[:4])[:, 0]), wrt=model)()
    mg.testing.record("first gradients", first)  # For `multigrad compare`.
    model.fit(x, y, batch_size=48, epochs=args.epochs, shuffle=False, verbose=2)
    guesses = model.predict(x_test, verbose=0).argmax(1)
    print(f"Test accuracy: {100 * (guesses == y_test).mean():.1f}%")
    print(f"Spread of the learned thresholds: {np.ptp(neurons.threshold.numpy()):.2f}")
    fired = keras.Model(trains, spikes).predict(x_test[:3], verbose=0)
    rates_so_far = fired.cumsum(axis=1) / np.arange(1, STEPS + 1, dtype="float32")[:, None]
    chances = ops.convert_to_numpy(model.layers[-1](rates_so_far))
    plot(test_images[:3], y_test[:3], x_test[:3], fired, chances, args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
