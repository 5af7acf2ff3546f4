"""A 784-512-10 training step in each installed engine's code, against the same in the backend's own."""

import importlib

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, race, report, training_steps
from keras import ops
from multigrad.startup import installed_engines

LIBRARIES = {"jax": "jax.numpy", "tensorflow": "tensorflow", "torch": "torch"}
SHAPES = [(784, 512), (512,), (512, 10), (10,)]


def network(tanh):
    return lambda x, w: tanh(x @ w[0] + w[1]) @ w[2] + w[3]


class Plain(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, [self.add_weight(shape) for shape in SHAPES]

    def call(self, x):
        return self.function(x, [ops.convert_to_tensor(each.value) for each in self.w])


def steps(layer, rows, jit_compile):
    model = keras.Sequential([keras.Input((784,)), layer])
    model.compile("adam", "mse", jit_compile=jit_compile)
    x, y = (np.random.default_rng(0).normal(size=(rows, n)).astype("float32") for n in (784, 10))
    return training_steps(model, x, y)


def compare(engine, rows, jit_compile="auto"):
    """Races one engine at a time, as idle thread pools take cores."""
    own, native = (importlib.import_module(LIBRARIES[name]).tanh for name in (engine, BACKEND))
    op = mg.foreign_op(engine)(network(own))
    layers = mg.OpLayer(op, {"w": list(map(mg.Weight, SHAPES))}), Plain(network(native))
    seconds = race({each.name: steps(each, rows, jit_compile) for each in layers}, seconds=4)
    target = 1.02 if engine == BACKEND else 1.5 if "torch" in (engine, BACKEND) else 1.15
    title = f"step in {engine} code{' under XLA' * (jit_compile is True)}, batch {rows} / native"
    report(title, *seconds.values(), at_most=target)


def main():
    for rows in (128, 2048):
        for engine in installed_engines():
            compare(engine, rows)
            if (BACKEND, engine) == ("tensorflow", "jax"):
                compare(engine, rows, jit_compile=True)


if __name__ == "__main__":
    main()
