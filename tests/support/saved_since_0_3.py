"""The models that tests/saved holds from release 0.3 on. `saved_models.py` writes them."""

import multigrad as mg
import keras
import numpy as np
from keras import layers, ops
from looking import OPTIMIZERS
from multigrad.parametrizations import Prune, Quantize, WeightNorm
from sample_layers import Affine, Counter, register
from sample_ops import tripled_slope

ONE = np.ones((1, 1), "float32")
X = np.float32([[1, 0, 0.5], [0.5, 2, 0], [0, 1, 3], [1, 1, 1]])
Y = np.float32([[1, -2], [0.5, 1], [-1, 3], [2, 0]])
KERNEL = np.float32([[0.9, -0.2], [0.4, 1.3], [-0.7, 0.1]])


@register
def summed(_, output):
    # A plain sum would let TensorFlow update a weight before it is read: see docs/backends.md.
    return ops.sum(output * ops.cast(output == output, output.dtype))


@register
def halved(x):
    return x / 2


def dense(kernel, **options):
    rows, columns = np.shape(kernel)
    layer = layers.Dense(columns, use_bias=False, kernel_initializer="zeros", **options)
    model = keras.Sequential([keras.Input((rows,)), layer])
    model.set_weights([np.float32(kernel)])
    return model


def train(model, x, y=None, steps=1):
    for _ in range(steps):
        model.train_on_batch(x, np.zeros(len(x), "float32") if y is None else y)
    return model


def with_sgd(model, rate, momentum=0.0):
    """Its loss is the sum of its outputs."""
    model.compile(keras.optimizers.SGD(rate, momentum), summed)
    return model


def view():
    changes = {
        "weights": {"*/kernel": halved},
        "outputs": {layers.Dense: Counter()},
        "activations": {"relu": tripled_slope},
    }
    return train(with_sgd(mg.rewrite(dense([[-2]], activation="relu"), **changes), 1.0, 0.5), ONE)


def new_compressed(kernel=KERNEL):
    pruned = mg.rewrite(dense(kernel), weights={"*/kernel": Prune(2 / 3, steps=3)})
    return with_sgd(mg.rewrite(pruned, weights={"*/kernel": Quantize(3, axis=-1)}), 0.125, 0.5)


def compressed():
    return train(new_compressed(), X[:1])


def weight_norm():
    normed = mg.rewrite(dense(KERNEL), weights={"*/kernel": WeightNorm()})
    return train(with_sgd(normed, 0.125), X[:1])


def quantized_output():
    rounded = mg.rewrite(dense([[1]]), outputs={layers.Dense: Quantize(2, signed=False)})
    rounded(np.float32([[1], [6]]), training=True)
    return with_sgd(rounded, 0.125)


def lora_view():
    model = dense([[4]])
    model.layers[0].enable_lora(1)
    model.layers[0].lora_kernel_a.assign(2 * ONE)
    model.layers[0].lora_kernel_b.assign(3 * ONE)
    return with_sgd(mg.rewrite(model, weights={"*/lora_kernel_a": halved}), 1.0)


@register
class Nesterov(mg.FlatOptimizer):
    def __init__(self, learning_rate=0.05, momentum=0.9, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.momentum = momentum

    def initial_state(self, x):
        return {"v": 0 * x}

    def step(self, state, x, g, learning_rate, value_and_grad):
        _, g = value_and_grad(x + self.momentum * state["v"])
        v = self.momentum * state["v"] - learning_rate * g
        return x + v, {"v": v}


LOOKING = {name.lower(): make for name, make in OPTIMIZERS.items()}
LOOKING["nesterov"] = lambda: Nesterov(0.05, momentum=0.5)


def after_two_steps(name):
    model = dense(KERNEL)
    model.compile(LOOKING[name](), "mse")
    return train(model, X, Y, steps=2)


def checkpointed():
    recurrent = mg.Recurrent(Affine(2.0, 1.0, streams=1), checkpoint=2)
    model = keras.Sequential([keras.Input((None, 1)), recurrent])
    model(np.ones((1, 2, 1), "float32"))
    return with_sgd(model, 2**-7)


def shared_cell():
    x, cell = keras.Input((1, 1)), Affine(2.0, 1.0)
    return with_sgd(keras.Model(x, mg.Recurrent(cell)(mg.Recurrent(cell)(x))), 0.25)


@register
def cubic(z, a):
    return z**3 + z - a


@register
def quartic(z, a):
    """Its slope is `cubic`."""
    return ops.sum(z**4 / 4 + z**2 / 2 - a * z)


@register
def scaled(z, a):
    return a * z


@mg.implicit(cubic)
def cardano(z0, a):
    r = (a / 2 + ops.sqrt(a * a / 4 + 1 / 27)) ** (1 / 3)
    return r - 1 / (3 * r)


@register
class Implicit(keras.Layer):
    def call(self, a):
        return cardano(ops.zeros_like(a), a)

    def compute_output_shape(self, shape):
        return shape


SOLVERS = {
    "root": lambda x, a: mg.ops.root(x, (a,), fn=cubic, tolerance=1e-5),
    "argmin": lambda x, a: mg.ops.argmin(x, (a,), fn=quartic, max_iterations=99),
    "linear_solve": lambda x, a: mg.ops.linear_solve(x, (a,), fn=scaled, symmetric=True),
    "implicit": lambda _, a: Implicit()(a),
}


def solver(name):
    x = keras.Input((1,))
    return with_sgd(keras.Model(x, SOLVERS[name](x, dense([[5]]).layers[0](x))), 1.0)


@register
class Drawing(mg.Model):
    """Each step adds a draw to its weight."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.total = self.add_weight((8,), "zeros")
        self.generator = keras.random.SeedGenerator(7)

    def train_step(self, _):
        draw = mg.random.randint((8,), 0, 256, seed=self.generator)
        self.optimizer.apply([-ops.cast(draw, "float32")], [self.total])
        return {"loss": ops.sum(self.total)}


def own_draws():
    model = Drawing()
    model.compile(keras.optimizers.SGD(1.0, 0.5))
    model.fit(ONE, verbose=0)
    return model


def write(folder):
    makers = (view, compressed, weight_norm, quantized_output, lora_view)
    for make in (*makers, checkpointed, shared_cell, own_draws):
        make().save(folder / f"{make.__name__}.keras")
    compressed().save_weights(folder / "compressed.weights.h5")
    for name in LOOKING:
        after_two_steps(name).save(folder / f"{name}.keras")
    for name in SOLVERS:
        solver(name).save(folder / f"{name}.keras")
    with mg.portable(0):
        model = keras.Sequential([keras.Input((64,)), layers.Dropout(0.5, seed=7)])
        model(np.ones((1, 64), "float32"), training=True)
        model.save(folder / "portable_dropout.keras")
