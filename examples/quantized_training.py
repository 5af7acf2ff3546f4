"""A network trained with 2-bit weights beats the same network rounded to 2 bits after training."""

import argparse

import multigrad as mg
import keras
import numpy as np
from digits import load_digits
from keras import ops

quantize = mg.ops.learned_step_quantize.with_options(bits=2)


class Dense(keras.layers.Dense):
    """Uses its kernel as it is, or on the four levels -2, -1, 0 and 1 times a learned step."""

    def __init__(self, units, quantized, **kwargs):
        super().__init__(units, **kwargs)
        self.quantized = quantized
        # An optimizer can carry a small step past zero, which would give NaN.
        start = keras.initializers.Constant(0.25)
        self.step = self.add_weight(
            (), start, constraint=lambda s: ops.maximum(s, 1e-4), name="step"
        )
        self.step.trainable = quantized

    def call(self, x):
        kernel = quantize(self.kernel, self.step) if self.quantized else self.kernel
        return self.activation(ops.matmul(x, kernel) + self.bias)


def train(quantized, x, y, epochs):
    start = mg.random.Initializer("glorot_uniform", seed=keras.random.SeedGenerator(0))
    hidden = Dense(16, quantized, activation="tanh", kernel_initializer=start)
    model = keras.Sequential(
        [keras.Input((64,)), hidden, Dense(10, quantized, kernel_initializer=start)]
    )
    schedule = keras.optimizers.schedules.CosineDecay(0.05, epochs * len(x) // 32)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(schedule, momentum=0.9), loss, metrics=["accuracy"])
    history = model.fit(x, y, epochs=epochs, shuffle=False, verbose=0)
    mg.testing.record(f"loss, quantized={quantized}", history.history["loss"])
    return model


def round_afterwards(model):
    """Gives each kernel the step that rounds it with the least squared error."""
    for layer in model.layers:
        kernel = layer.kernel.numpy()
        steps = np.linspace(0.05, 1, 40) * np.abs(kernel).max()
        candidates = [ops.convert_to_numpy(quantize(layer.kernel, float(step))) for step in steps]
        layer.kernel.assign(min(candidates, key=lambda rounded: np.sum((rounded - kernel) ** 2)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    (x, y), test = load_digits()
    model = train(False, x, y, args.epochs)
    print(f"Full precision: {model.evaluate(*test, verbose=0)[1]:.1%}")
    round_afterwards(model)
    print(f"Rounded to 2 bits afterwards: {model.evaluate(*test, verbose=0)[1]:.1%}")
    model = train(True, x, y, args.epochs)
    print(f"Trained at 2 bits: {model.evaluate(*test, verbose=0)[1]:.1%}")


if __name__ == "__main__":
    main()
