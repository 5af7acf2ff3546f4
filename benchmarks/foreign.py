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


def steps(layer, rows):
    model = keras.Sequential([keras.Input((784,)), layer])
    model.compile("adam", "mse")
    x, y = (np.random.default_rng(0).normal(size=(rows, n)).astype("float32") for n in (784, 10))
    return training_steps(model, x, y)


def main():
    def tanh_of(engine):
        return importlib.import_module(LIBRARIES[engine]).tanh

    for rows in (128, 2048):
        contenders = {"native": steps(Plain(network(tanh_of(BACKEND))), rows)}
        for engine in installed_engines():
            op = mg.foreign_op(engine)(network(tanh_of(engine)))
            contenders[engine] = steps(mg.OpLayer(op, {"w": list(map(mg.Weight, SHAPES))}), rows)
        for engine in installed_engines():  # One at a time, as idle thread pools take cores.
            seconds = race({name: contenders[name] for name in (engine, "native")}, seconds=4)
            target = 1.02 if engine == BACKEND else 1.5 if "torch" in (engine, BACKEND) else 1.15
            report(
                f"step in {engine} code, batch {rows} / native", *seconds.values(), at_most=target
            )


if __name__ == "__main__":
    main()
