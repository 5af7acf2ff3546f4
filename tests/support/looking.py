"""A small network, and SAM, Sophia and SOAP on it, both in Keras and in float64 NumPy."""

import multigrad as mg
import keras
import numpy as np
from keras import layers
from support import numpy

ROWS, WIDTH, STEPS = 8, 4, 20
_random = np.random.default_rng(0)
X = _random.normal(size=(ROWS * STEPS, 3)).astype("float32")
Y, SAMPLE_WEIGHT = np.sin(X[:, :2]), _random.uniform(0.5, 1.5, len(X)).astype("float32")
SHAPES = [(3, WIDTH), (WIDTH,), (WIDTH,), (WIDTH,), (WIDTH, 2), (2,)]
START = _random.normal(0, 0.5, sum(map(np.prod, SHAPES))).astype("float32").astype(float)


def parts_of(x, shapes=SHAPES):
    parts = np.split(x, np.cumsum(list(map(np.prod, shapes)))[:-1].astype(int))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def joined(parts):
    return np.concatenate([np.ravel(numpy(part)) for part in parts])


def new_layers():
    return [
        layers.Dense(WIDTH, "tanh", kernel_regularizer=keras.regularizers.L2(0.01)),
        layers.BatchNormalization(momentum=0.5, epsilon=0.1),
        mg.random.Dropout(0.25, seed=1),
        layers.Dense(2),
    ]


def network(kind=keras.Model):
    inputs = keras.Input((3,))
    model = kind(inputs, keras.Sequential(new_layers())(inputs))
    for weight, value in zip(model.trainable_weights, parts_of(START), strict=True):
        weight.assign(value)
    return model


def fit(model, first=0, last=STEPS, **options):
    x, y, weight = (each[first * ROWS : last * ROWS] for each in (X, Y, SAMPLE_WEIGHT))
    options = {"batch_size": ROWS, "shuffle": False, "verbose": 0, **options}
    return model.fit(x, y, sample_weight=weight, **options).history


class Batch:
    """The network's loss on one batch. Derivatives come from complex steps and differences."""

    def __init__(self, index, mask):
        rows = slice(index * ROWS, (index + 1) * ROWS)
        self.x, self.y, self.weight, self.mask = X[rows], Y[rows], SAMPLE_WEIGHT[rows], mask

    def hidden(self, x):
        kernel, bias = parts_of(x)[:2]
        return np.tanh(self.x @ kernel + bias)

    def loss(self, x):
        (kernel, _, gamma, beta, last, bias), h = parts_of(x), self.hidden(x)
        h = h - h.mean(0)
        h = (gamma * h / np.sqrt((h * h).mean(0) + 0.1) + beta) * self.mask
        errors = ((h @ last + bias - self.y) ** 2).mean(1)
        return (self.weight * errors).mean() + 0.01 * (kernel * kernel).sum()

    def grad(self, x):
        return np.array([self.loss(x + 1e-20j * e).imag for e in np.eye(len(x))]) * 1e20

    def hvp(self, x, v):
        return (self.grad(x + 1e-6 * v) - self.grad(x - 1e-6 * v)) / 2e-6


def sam(rate=0.05, momentum=0.5, rho=0.2):
    v = 0

    def step(batch, x, _):
        nonlocal v
        g = batch.grad(x)
        v = momentum * v - rate * batch.grad(x + rho * g / np.linalg.norm(g))
        return x + v

    return step


def sophia(rate=0.02, gamma=20, interval=3, seed=5):
    m, h = 0, 0

    def step(batch, x, index):
        nonlocal m, h
        m = 0.96 * m + 0.04 * batch.grad(x)
        if index % interval == 0:
            u = numpy(mg.random.normal(x.shape, seed=np.int32([seed, index]))).astype(float)
            h = 0.99 * h + 0.01 * u * batch.hvp(x, u)
        return x - rate * np.clip(m / np.maximum(gamma * h, 1e-7), -1, 1)

    return step


def orthonormal(matrix):
    """Gram-Schmidt, whose signs are not LAPACK's."""
    columns = []
    for column in matrix.T:
        column = column - sum(each * (each @ column) for each in columns)
        columns.append(column / np.linalg.norm(column))
    return np.transpose(columns)


def soap_directions(shape, interval, beta=0.95):
    """For one weight, with one basis for all its entries: the Kronecker product of those of its axes."""
    sizes = shape if len(shape) > 1 else ()
    factors, bases, m, v = [0] * len(sizes), list(map(np.eye, sizes)), 0, 0

    def direction(g, index):
        nonlocal m, v
        basis = np.eye(1 if sizes else g.size)
        for each in bases:
            basis = np.kron(basis, each)
        m, v = beta * m + (1 - beta) * g.ravel(), beta * v + (1 - beta) * (g.ravel() @ basis) ** 2
        size = np.sqrt(v / (1 - beta ** (index + 1)))
        size += 1e-8 + (1e-4 * size.max() if sizes else 0)
        result = basis @ (m @ basis / (1 - beta ** (index + 1)) / size)
        for axis, n in enumerate(sizes):
            others = [each for each in range(g.ndim) if each != axis]
            factors[axis] = beta * factors[axis] + (1 - beta) * np.tensordot(g, g, (others, others))
            if index % interval == 0:
                shifted = factors[axis] / np.trace(factors[axis]) + 1e-3 * np.eye(n)
                bases[axis] = orthonormal(shifted @ bases[axis])
        return result

    return direction


def soap(rate=0.02, interval=3):
    directions = [soap_directions(shape, interval) for shape in SHAPES]

    def step(batch, x, index):
        pairs = zip(directions, parts_of(batch.grad(x)), strict=True)
        return x - rate * np.concatenate([direction(g, index) for direction, g in pairs])

    return step


REFERENCES = {"SAM": sam, "Sophia": sophia, "SOAP": soap}
OPTIMIZERS = {
    "SAM": lambda: mg.optimizers.SAM(keras.optimizers.SGD(0.05, momentum=0.5), rho=0.2),
    "Sophia": lambda: mg.optimizers.Sophia(0.02, gamma=20, update_interval=3, seed=5),
    "SOAP": lambda: mg.optimizers.SOAP(0.02, update_interval=3),
}


def expected_run(step, steps=STEPS):
    """The weights and the moving mean at the end, and the loss before each step."""
    x, mean, losses, dropout = START, 0, [], mg.random.Dropout(0.25, seed=1)
    for index in range(steps):
        batch = Batch(index, numpy(dropout(np.ones((ROWS, WIDTH), "float32"), training=True)))
        losses.append(batch.loss(x))
        mean = (mean + batch.hidden(x).mean(0)) / 2
        x = step(batch, x, index)
    return x, mean, losses


def check_run(model, step, steps=STEPS, tolerance=2e-5):
    """Returns the losses that the model should have seen."""
    x, mean, losses = expected_run(step, steps)
    np.testing.assert_allclose(joined(model.trainable_weights), x, atol=tolerance)
    np.testing.assert_allclose(numpy(model.non_trainable_weights[0]), mean, atol=tolerance)
    return losses
