"""multigrad's transforms against each engine's own, on the same `keras.ops` code, compiled alike.

JAX and TensorFlow compile both sides. torch runs both eagerly, as multigrad's transforms do there.
"""

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, peak_megabytes, race, report
from keras import ops

if BACKEND == "jax":
    import jax

    def ready(function):
        compiled = jax.jit(function)
        return lambda *args: jax.block_until_ready(compiled(*args))

    jvp, hessian, forward, reverse = jax.jvp, jax.hessian, jax.jacfwd, jax.jacrev

    def per_example(loss):
        return jax.vmap(jax.grad(loss), (None, 0))

elif BACKEND == "torch":
    import torch
    from torch import func

    ready = torch.no_grad()
    jvp, hessian, forward, reverse = func.jvp, func.hessian, func.jacfwd, func.jacrev

    def per_example(loss):
        return func.vmap(func.grad(loss), (None, 0))

else:
    import tensorflow as tf

    ready = tf.function(autograph=False)

    def jvp(f, primals, tangents):
        with tf.autodiff.ForwardAccumulator(list(primals), list(tangents)) as accumulator:
            y = f(*primals)
        return y, accumulator.jvp(y)

    def taped(f, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            return tape, f(x)

    def gradient(f, x):
        tape, y = taped(f, x)
        return tape.gradient(y, x)

    def reverse(f):
        def jacobian(x):
            tape, y = taped(f, x)
            return tape.jacobian(y, x)

        return jacobian

    def forward(f):
        def jacobian(x):
            columns = tf.vectorized_map(lambda v: jvp(f, [x], [v])[1], tf.eye(x.shape[0]))
            return tf.transpose(columns)

        return jacobian

    def hessian(f):
        return reverse(lambda x: gradient(f, x))

    def per_example(loss):
        return lambda w, xs: tf.vectorized_map(lambda x: gradient(lambda w: loss(w, x), w), xs)


TARGET = 1.5 if BACKEND == "torch" else 1.2
random = np.random.default_rng(0)


def normal(*shape):
    return ops.convert_to_tensor(random.normal(size=shape) / np.sqrt(shape[0]), "float32")


def network(weights, x):
    for w in weights:
        x = ops.tanh(ops.matmul(x, w))
    return x


def compare(title, ours, peers, *args, at_most=TARGET):
    functions = list(map(ready, [ours, *peers]))
    first, *others = (
        [ops.convert_to_numpy(y) for y in keras.tree.flatten(f(*args))] for f in functions
    )
    for other in others:
        for a, b in zip(first, other, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())
    contenders = {index: lambda f=f: f(*args) for index, f in enumerate(functions)}
    mine, *theirs = race(contenders, seconds=3).values()
    report(title, mine, min(theirs, key=np.median), at_most=at_most)


def curve(points):
    t = ops.linspace(0.0, 1.0, points)
    return lambda p: sum(p[i] * ops.exp(-p[i + 1] * t) for i in range(0, 6, 2))


def on_networks(size, width, rows, unknowns):
    weights, x = [normal(width, width) for _ in range(3)], normal(rows, width)
    compare(
        f"jvp, {size} / native",
        lambda x, w: mg.jvp(lambda x: network(w, x), (x,), (x,)),
        [lambda x, w: jvp(lambda x: network(w, x), (x,), (x,))],
        x,
        weights,
    )

    def loss(w, row):
        return ops.sum(ops.square(network(w, row[None])))

    mapped = mg.vmap(mg.grad(loss), (None, 0))
    compare(f"per-example gradients, {size} / native", mapped, [per_example(loss)], weights, x[:64])
    inner = [normal(unknowns, width), *weights]
    compare(
        f"hessian, {size} / native",
        lambda p, w: mg.hessian(lambda p: loss(w, p))(p),
        [lambda p, w: hessian(lambda p: loss(w, p))(p)],
        normal(unknowns),
        inner,
    )


def on_jacobians(points):
    tall, matrix = curve(points), normal(points, 6)

    def wide(x):
        return ops.sum(ops.sin(x[:, None] * matrix), axis=0)

    for shape, f, x in (("tall", tall, normal(6)), ("wide", wide, normal(points))):
        # At the larger size the other mode needs 90 GB.
        peers = (
            [forward(f), reverse(f)]
            if points < 10_000
            else [(forward if f is tall else reverse)(f)]
        )
        title = f"{shape} Jacobian, {points:,} by 6 / better native mode"
        compare(title, mg.jacobian(f, mode="auto"), peers, x, at_most=2)


def on_memory():
    peaks = []
    for points in (150_000, 1_500_000):
        jacobian = ready(mg.jacobian(curve(points), mode="auto"))
        peaks.append(peak_megabytes(lambda jacobian=jacobian: jacobian(normal(6))))
    print(
        f"{BACKEND:<11}  peak MB for 150,000 and 1,500,000 outputs: {peaks[0]:.0f}, {peaks[1]:.0f}"
    )


if __name__ == "__main__":
    on_networks("small", width=32, rows=32, unknowns=8)
    on_networks("large", width=256, rows=1024, unknowns=256)
    on_jacobians(2000)
    on_jacobians(150_000)
    on_memory()
