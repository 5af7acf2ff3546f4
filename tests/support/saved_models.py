"""The models in tests/saved. Run this to write them for a new format; never rewrite old ones."""

import multigrad as mg
import keras
import numpy as np
import sample_host_ops
from sample_layers import Affine, Counter
from sample_ops import rounded, rounded_product, scale_layer, signed_loss, tripled_slope
from sample_optimizers import Momentum
from support import ROOT

FOLDER = ROOT / "tests" / "saved"
ONE = np.ones((1, 1), "float32")
X = np.float32([[1, 0, 0.5], [0.5, 2, 0], [0, 1, 3], [1, 1, 1]])
SOLUTION = np.float32([[1], [-1], [0.5]])
METHODS = {
    "lbfgs": lambda: mg.optimizers.LBFGS(memory=2),
    "bfgs": mg.optimizers.BFGS,
    "ssbroyden": mg.optimizers.SSBroyden,
    "ellipsoid": lambda: mg.optimizers.Ellipsoid(radius=3),
    "ralgorithm": lambda: mg.optimizers.RAlgorithm(dilation=3, memory=8),
}


def op_layer():
    inputs = keras.Input((1,))
    hidden = keras.layers.Activation(tripled_slope)(scale_layer(rounded_product, 1.2)(inputs))
    model = keras.Model(inputs, mg.ops.reverse_gradient(rounded(hidden), 0.5))
    model.compile(keras.optimizers.SGD(0.25), signed_loss)
    return model


def host_op():
    weights = {"w": mg.Weight((1,), keras.initializers.Constant(2))}
    model = keras.Sequential([keras.Input((1,)), mg.OpLayer(sample_host_ops.product, weights)])
    model.compile(keras.optimizers.SGD(0.25), "mae")
    return model


def stateful():
    model = keras.Sequential([keras.Input((1,)), Affine(w=2.0, start=1.0, streams=2), Counter()])
    model.predict(np.ones((3, 1)), batch_size=2, verbose=0)
    return model


def dropout():
    dense = keras.layers.Dense(1, kernel_initializer=mg.random.Initializer("he_normal", seed=3))
    model = keras.Sequential([keras.Input((64,)), mg.random.Dropout(0.5, seed=7), dense])
    model(np.ones((1, 64), "float32"), training=True)
    return model


def linear(optimizer, width):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((width,)), dense])
    model.compile(optimizer, "mse")
    return model


def flat_optimizer():
    model = linear(Momentum(0.125, momentum=0.5), 1)
    model.fit(ONE, ONE, verbose=0)
    return model


def iterate(model, count):
    return mg.fit_full_batch(model, X, X @ SOLUTION, max_iterations=count, verbose=0).x[0]


def in_mid_run(name):
    iterate(model := linear(METHODS[name](), 3), 2)
    return model


if __name__ == "__main__":
    from multigrad.base.saving import FORMAT

    (folder := FOLDER / f"format_{FORMAT}").mkdir()
    for make in (op_layer, host_op, stateful, dropout, flat_optimizer):
        make().save(folder / f"{make.__name__}.keras")
    for name in METHODS:
        in_mid_run(name).save(folder / f"{name}.keras")
