"""An activation in NumPy, with `for` and `if`, trains a classifier.

A block of units passes whole if any of them is positive, and otherwise becomes zeros. The same rule
as a plain op ends on the same weights.
"""

import argparse

import multigrad as mg
import keras
import numpy as np
from digits import load_digits
from keras import ops

BLOCK = 4


def open_gates(x):
    gates = np.zeros_like(x)
    for start in range(0, len(x), BLOCK):
        if any(value > 0 for value in x[start : start + BLOCK]):
            gates[start : start + BLOCK] = 1
    return gates


@mg.host_op("(n)->(n)")
def numpy_block_relu(x):
    gates = open_gates(x)
    return mg.save(x * gates, gates=gates)


@numpy_block_relu.backward
def numpy_block_relu_backward(dy, gates):
    return dy * gates


@mg.op
def plain_block_relu(x):
    blocks = ops.reshape(x, (-1, x.shape[-1] // BLOCK, BLOCK))
    gates = ops.repeat(ops.any(blocks > 0, axis=-1), BLOCK, axis=-1)
    return mg.save(ops.where(gates, x, 0), gates=gates)


@plain_block_relu.backward
def plain_block_relu_backward(dy, gates):
    return ops.where(gates, dy, 0)


def train(activation, x, y, epochs):
    start = mg.random.Initializer("glorot_uniform", seed=keras.random.SeedGenerator(0))
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(32, kernel_initializer=start),
            mg.OpLayer(activation),
            keras.layers.Dense(10, kernel_initializer=start),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss, metrics=["accuracy"])
    model.fit(x, y, epochs=epochs, shuffle=False, verbose=2)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    (x, y), test = load_digits()
    on_host, plain = (train(op, x, y, args.epochs) for op in (numpy_block_relu, plain_block_relu))
    pairs = zip(on_host.get_weights(), plain.get_weights(), strict=True)
    mg.testing.record_model(on_host, *test)
    print(f"Test accuracy: {on_host.evaluate(*test, verbose=0)[1]:.1%}")
    print(f"Largest difference from the plain op: {max(abs(a - b).max() for a, b in pairs):.1e}")


if __name__ == "__main__":
    main()
