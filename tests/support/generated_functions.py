"""Functions that mix layers, optimizers, loops and transforms, each drawn from a seed.

One seed gives one function in two spellings: with multigrad's loops and `jit`, and in plain Python.
"""

import functools
import importlib
import types
from contextlib import nullcontext

import multigrad as mg
import keras
import numpy as np
from keras import layers, ops
from sample_layers import Total
from sample_ops import tripled_slope
from sample_optimizers import Momentum
from support import BACKEND, numpy

ROWS, WIDTH = 4, 2


@mg.host_op("(n)->(n)", vectorized=True)
def sine(x):
    return np.sin(x)


@sine.backward
def sine_backward(dy, x):
    return 2 * dy * np.cos(x)


@sine.jvp
def sine_jvp(dx, x):
    return 2 * dx * np.cos(x)


def python_scan(f, carry, xs, checkpoint=None):
    ys = []
    for x in ops.unstack(xs):
        carry, y = f(carry, x)
        ys.append(y)
    return carry, ops.stack(ys)


def python_while_loop(cond, body, carry, max_steps):
    for _ in range(max_steps):
        if not cond(carry):
            break
        carry = body(carry)
    return carry


def untraced():
    """On JAX, Keras's optimizers can't assign in their branches unless those run as Python."""
    return importlib.import_module("jax").disable_jit() if BACKEND == "jax" else nullcontext()


PYTHON = types.SimpleNamespace(
    updating=untraced,
    scan=python_scan,
    while_loop=python_while_loop,
    checkpoint=lambda f: f,
    jit=lambda f: f,
    cond=lambda flag, yes, no: yes() if flag else no(),
)
OURS = types.SimpleNamespace(
    updating=nullcontext,
    scan=mg.scan,
    while_loop=mg.while_loop,
    checkpoint=mg.checkpoint,
    jit=mg.jit,
    cond=ops.cond,
)
OPTIMIZERS = [
    lambda: keras.optimizers.Adam(0.05, epsilon=0.01),
    lambda: keras.optimizers.SGD(
        0.05, 0.5, weight_decay=0.1, use_ema=True, ema_overwrite_frequency=2
    ),
    lambda: keras.optimizers.RMSprop(0.01, epsilon=0.01, gradient_accumulation_steps=2),
    lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), initial_scale=4.0),
    lambda: keras.optimizers.Nadam(0.05, epsilon=0.01),
    lambda: Momentum(0.05, momentum=0.5, global_clipnorm=1.0),
]
PURE = ["dense", "op", "host"]
STATEFUL = ["norm", "dropout", "keras_dropout", "noise", "metric", "counter", "branch", "state"]
LOOPS = ["scan", "chunked_scan", "while_loop", "checkpoint", "jit"]


class Drawn:
    """A function of a tensor shaped (ROWS, WIDTH), and the things that own its variables."""

    def __init__(self, seed, spelling, without=()):
        self.random, self.spelling = np.random.default_rng(seed), spelling
        self.start = mg.random.Initializer(seed=keras.random.SeedGenerator(seed))
        self.owners, self.names, self.without = [], [], {*without}
        self.function = self.chain(depth=2, order=0, is_mapped=False)

    def values(self):
        found = (x for each in self.owners for x in getattr(each, "variables", [each]))
        return [np.float64(numpy(x)) for x in found]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def own(self, owner):
        self.owners.append(owner)
        return owner

    def chain(self, depth, **where):
        blocks = [self.block(depth, **where), self.block(min(depth, 1) * (depth - 1), **where)]
        return lambda x: functools.reduce(lambda x, block: block(x), blocks, x)

    def block(self, depth, order, is_mapped):
        if not depth:
            # A host op has first derivatives only.
            left_out = self.without | ({"host"} if order > 1 else set())
            name = self.pick([x for x in PURE + STATEFUL * (not is_mapped) if x not in left_out])
            self.names.append(name)
            return getattr(self, name)()
        derivatives = ["grad", "jvp"] * (order < 2) + ["update"] * 3 * (not order and not is_mapped)
        name = self.pick([x for x in (*LOOPS, "vmap", *derivatives) if x not in self.without])
        self.names.append(f"{name}(")
        order += {"grad": 1, "jvp": 1, "update": 1}.get(name, 0)
        inner = self.chain(depth - 1, order=order, is_mapped=is_mapped or name == "vmap")
        self.names.append(")")
        return getattr(self, name)(inner)

    def built(self, layer):
        layer.build((ROWS, WIDTH))
        return self.own(layer)

    def training(self, layer):
        return functools.partial(self.built(layer), training=True)

    def dense(self):
        return self.built(layers.Dense(WIDTH, "tanh", kernel_initializer=self.start))

    def op(self):
        return lambda x: tripled_slope(ops.sin(x))

    def host(self):
        return sine

    def norm(self):
        return self.training(layers.BatchNormalization(momentum=0.5, epsilon=0.5))

    def dropout(self):
        return self.training(mg.random.Dropout(0.25, seed=len(self.names)))

    def keras_dropout(self):
        return self.training(layers.Dropout(0.25, seed=len(self.names)))

    def noise(self):
        self.own((seeds := keras.random.SeedGenerator(len(self.names))).state)
        return lambda x: x * mg.random.uniform((ROWS, WIDTH), seed=seeds)

    def metric(self):
        mean = self.own(keras.metrics.Mean())
        return lambda x: (mean.update_state(x), ops.sin(x + mean.result()))[1]

    def counter(self):
        count = self.own(keras.Variable(1.0, trainable=False))
        return lambda x: x * ops.cos(count.assign_add(1.0))

    def branch(self):
        count, total = (self.own(keras.Variable(0.0, trainable=False)) for _ in range(2))

        def sometimes(x):
            def add():
                total.assign_add(ops.mean(x))
                return ops.sin(x)

            return self.spelling.cond(count.assign_add(1.0) % 2 > 0.5, add, lambda: x / 2)

        return sometimes

    def state(self):
        total = self.built(Total(streams=ROWS))
        return lambda x: ops.sin(total(x))

    def scan(self, inner, checkpoint=None):
        def step(carry, rate):
            carry = ops.tanh(inner(carry) * rate)
            return carry, carry * carry

        def scanned(x):
            rates = ops.cos(ops.arange(3, dtype="float32") * ops.mean(x))
            last, squares = self.spelling.scan(step, x, rates, checkpoint=checkpoint)
            return last + ops.mean(squares, axis=0)

        return scanned

    def chunked_scan(self, inner):
        return self.scan(inner, checkpoint=self.pick([1, 2, 3]))

    def while_loop(self, inner):
        limit = self.pick([1, 4])

        def looped(x):
            def body(carry):
                return carry[0] + 1, ops.tanh(inner(carry[1]) + x)

            first = ops.zeros((), "int32"), x
            return self.spelling.while_loop(lambda c: c[0] < 2, body, first, max_steps=limit)[1]

        return looped

    def checkpoint(self, inner):
        return lambda x: self.spelling.checkpoint(lambda y: inner(y) * ops.cos(x))(x)

    def jit(self, inner):
        return self.spelling.jit(inner)

    def vmap(self, inner):
        return lambda x: ops.mean(mg.vmap(inner)(ops.stack([x, x / 2])), axis=0)

    def grad(self, inner):
        return lambda x: ops.tanh(x + mg.grad(lambda x: ops.sin(inner(x)))(x))

    def jvp(self, inner):
        return lambda x: ops.tanh(sum(mg.jvp(inner, (x,), (ops.cos(x),))))

    def update(self, inner):
        dense, optimizer = self.dense(), self.own(self.pick(OPTIMIZERS)())

        def loss(x):
            y = inner(dense(x))
            return optimizer.scale_loss(ops.mean(ops.square(y - x))), y

        def updated(x):
            grads, y = mg.grad(loss, has_aux=True, wrt=dense)(x)
            with self.spelling.updating():
                optimizer.apply(grads, dense.trainable_weights)
            return y

        return updated
