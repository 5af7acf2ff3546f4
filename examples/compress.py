"""Takes a trained model to 90% sparsity, and to 4 bits, and saves each as a plain Keras model."""

import argparse

import multigrad as mg
import keras
import matplotlib.pyplot as plt
import numpy as np
from digits import load_small_mnist
from keras import layers

BATCH = 100


def network(seed):
    start = {"kernel_initializer": mg.random.Initializer(seed=keras.random.SeedGenerator(seed))}
    hidden = [
        layers.Flatten(),
        layers.Dense(128, "relu", **start),
        layers.Dense(128, "relu", **start),
    ]
    return keras.Sequential([keras.Input((28, 28, 1)), *hidden, layers.Dense(10, **start)])


def train(model, x, y, epochs):
    schedule = keras.optimizers.schedules.CosineDecay(0.005, epochs * len(x) // BATCH)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(schedule), loss)
    model.fit(x, y, batch_size=BATCH, epochs=epochs, shuffle=False, verbose=0)


def describe(name, model, x, y):
    accuracy = np.mean(model.predict(x, BATCH, verbose=0).argmax(1) == y)
    kernels = [weight.numpy() for weight in model.weights if weight.name == "kernel"]
    zeros = sum(np.sum(each == 0) for each in kernels) / sum(each.size for each in kernels)
    levels = max(len(np.unique(each)) for each in kernels)
    print(f"{name} accuracy: {accuracy:.1%}, zeros: {zeros:.1%}, values in a kernel: {levels}")
    return f"{name}, {accuracy:.1%} right", kernels[-1].ravel()


def plot(kernels):
    figure, axes = plt.subplots(1, 3, figsize=(9, 2.5), sharey=True, layout="constrained")
    for axis, (title, kernel) in zip(axes, kernels, strict=True):
        axis.hist(kernel, 101, log=True)
        axis.set(title=title, xlabel="Weight in the last layer")
    axes[0].set_ylabel("Count")
    figure.savefig("compress.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    (x, y), test = load_small_mnist()
    model = network(args.seed)
    ways = {
        "Pruned": mg.parametrizations.Prune(0.9, steps=args.epochs * len(x) // BATCH // 2),
        "Quantized": mg.parametrizations.Quantize(4),
    }
    first_view = mg.rewrite(model, weights={"*/kernel": mg.parametrizations.Prune(0.9)})
    mg.testing.record("pruned before training", first_view(x[:1]))
    train(model, x, y, args.epochs)
    trained, kernels = model.get_weights(), [describe("Original", model, *test)]
    for name, parametrization in ways.items():
        model.set_weights(trained)  # A view trains the weights that it shares with the model.
        view = mg.rewrite(model, weights={"*/kernel": parametrization})
        train(view, x, y, args.epochs)
        plain = view.bake()
        plain.save(f"{name.lower()}.keras")
        kernels.append(describe(name, plain, *test))
    plot(kernels)


if __name__ == "__main__":
    main()
