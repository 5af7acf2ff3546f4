"""Shows where a classifier sees each of two digits, by Grad-CAM, integrated gradients and guided backprop."""

import argparse

import multigrad as mg
import keras
import matplotlib.pyplot as plt
import numpy as np
from digits import load_small_mnist
from keras import layers, ops


def classifier():
    """Its convolutions are a nested model, as a pretrained base would be."""
    start = {
        "kernel_initializer": mg.random.Initializer("he_normal", seed=keras.random.SeedGenerator(0))
    }
    convolutions = [
        layers.Conv2D(16, 5, 2, "same", activation="relu", **start),
        layers.Conv2D(32, 3, 2, "same", activation="relu", **start),
        layers.Conv2D(64, 3, 1, "same", activation="relu", name="last", **start),
    ]
    head = [layers.GlobalMaxPooling2D(), layers.Dense(10, **start)]
    return keras.Sequential([keras.Input((28, None, 1)), keras.Sequential(convolutions), *head])


def explanations(model, images, classes):
    heat = mg.explain.grad_cam(model, images, "last", classes)
    maps = {
        "Grad-CAM": ops.image.resize(heat[..., None], images.shape[1:3]),
        "Integrated gradients": mg.explain.integrated_gradients(model, images, classes),
        "Guided backprop": mg.explain.guided_backprop(model, images, classes),
    }
    return {name: ops.convert_to_numpy(each)[..., 0] for name, each in maps.items()}


def plot(images, classes, maps):
    figure, axes = plt.subplots(
        len(images), 4, figsize=(9, 1.2 * len(images)), layout="constrained"
    )
    for index, (first, *others) in enumerate(axes):
        first.imshow(images[index, ..., 0], cmap="gray_r")
        first.set_ylabel(f"Why {classes[index]}?")
        for axis, each in zip(others, maps.values(), strict=True):
            limit = np.abs(each[index]).max()
            axis.imshow(each[index], cmap="RdBu_r", vmin=-limit, vmax=limit)
            axis.contour(images[index, ..., 0], [0.5], colors="black", linewidths=0.4)
    for axis, title in zip(axes[0], ["Image", *maps], strict=True):
        axis.set_title(title)
    plt.setp(axes, xticks=[], yticks=[])
    figure.savefig("explain.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()

    (x, y), (x_test, y_test) = load_small_mnist()
    model = classifier()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    schedule = keras.optimizers.schedules.CosineDecay(0.01, args.epochs * len(x) // 50)
    model.compile(keras.optimizers.Adam(schedule), loss, metrics=["accuracy"])
    mg.testing.record("maps before training", explanations(model, x[:1], y[:1]))
    model.fit(x, y, batch_size=50, epochs=args.epochs, shuffle=False, verbose=2)
    print(f"Test accuracy: {model.evaluate(x_test, y_test, verbose=0)[1]:.1%}")

    # Two different digits side by side, and a question about each.
    left, right = np.array([(i, i + 1) for i in range(0, 24, 2) if y_test[i] != y_test[i + 1]]).T
    images = np.repeat(np.concatenate([x_test[left], x_test[right]], 2), 2, 0)
    classes = np.stack([y_test[left], y_test[right]], 1).ravel()
    maps = explanations(model, images, classes)
    for name, each in maps.items():
        halves = np.maximum(each, 0).reshape(len(each), 28, 2, 28).sum((1, 3))
        asked = halves[np.arange(len(each)), np.arange(len(each)) % 2]
        print(
            f"{name}, share of its evidence on the digit asked about: {np.mean(asked / halves.sum(1)):.0%}"
        )
    plot(images[:4], classes, maps)


if __name__ == "__main__":
    main()
