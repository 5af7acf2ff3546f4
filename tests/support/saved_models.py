"""The models in tests/saved. Run this with a name to write a new folder; never rewrite an old one.

Of the new folder, keep the files that are new, or whose contents differ from the last release's.
"""

import sys

import multigrad as mg
import codebook
import keras
import numpy as np
import sample_host_ops
import saved_since_0_3
from sample_layers import Affine, Counter, register
from sample_ops import rounded, rounded_product, scale_layer, signed_loss, tripled_slope
from sample_optimizers import Momentum
from support import GUEST, ROOT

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


def recurrent():
    model = keras.Sequential([keras.Input((None, 1)), mg.Recurrent(Affine(2.0, 1.0, streams=1))])
    model.predict(np.ones((1, 2, 1)), verbose=0)
    return model


def learned_state():
    return codebook.trained()[0]


@register
class TwoPlayers(mg.Model):
    """Each weight has an optimizer of its own, and a constant gradient."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = (self.add_weight((), "zeros") for _ in range(2))

    def compile(self, optimizer, other):
        super().compile(optimizer)
        self.other = other

    def train_step(self, x):
        self.optimizer.apply(mg.grad(lambda: 1 * self.first, wrt=[self.first])(), [self.first])
        self.other.apply(mg.grad(lambda: 2 * self.second, wrt=[self.second])(), [self.second])
        return {"loss": self.first + self.second}


def own_step():
    model = TwoPlayers()
    model.compile(keras.optimizers.SGD(1.0, 0.5), other=Momentum(1.0, momentum=0.25))
    model.fit(ONE, verbose=0)
    return model


def bounded():
    dense = keras.layers.Dense(1, None, False, "zeros", kernel_constraint=mg.Bounds(upper=0.5))
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(mg.optimizers.LBFGS(), "mse")
    mg.fit_full_batch(model, ONE, ONE / 4, verbose=0)
    return model


def marquardt():
    iterate(model := linear(mg.optimizers.LevenbergMarquardt(), 3), 1)
    return model


@mg.foreign_op(GUEST, name="saved.foreign")
def foreign_line(x, params):
    """These operators are valid code of every engine."""
    return params["slope"] * x + params["rest"][0]


def foreign():
    weights = {"params": {"slope": np.float32([2]), "rest": (mg.Weight((), "ones"),)}}
    return keras.Sequential([keras.Input((1,)), mg.OpLayer(foreign_line, weights)])


@register
def torch_norm():
    import torch

    return torch.nn.BatchNorm1d(1, eps=1, momentum=0.5)


def torch_layer():
    model = keras.Sequential([keras.Input((1,)), mg.TorchLayer(torch_norm)])
    model(np.float32([[0], [2], [4], [6], [8]]) - 1, training=True)  # Mean 3, variance 10.
    model.trainable_weights[0].assign([3.0])
    return model


def main(name):
    """Run it on JAX, with torch installed: Keras's optimizers saved on torch load only there."""
    (folder := FOLDER / name).mkdir()
    makers = (op_layer, host_op, stateful, dropout, flat_optimizer, recurrent, learned_state)
    for make in (*makers, own_step, bounded, marquardt, foreign, torch_layer):
        make().save(folder / f"{make.__name__}.keras")
    for name in METHODS:
        in_mid_run(name).save(folder / f"{name}.keras")
    saved_since_0_3.write(folder)


if __name__ == "__main__":
    main(sys.argv[1])
