"""`mg.jit` and `mg.scan` against each engine's own, and what a checkpoint saves and costs."""

import os
import subprocess
import sys
import time

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, NO_POOL, gpu_peak_megabytes, peak_megabytes, race, report, wait_for
from keras import layers, ops

if BACKEND == "jax":
    import jax
elif BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "mlx":
    import mlx.core as mx
else:
    import torch

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return ops.convert_to_tensor(RANDOM.normal(size=shape).astype("float32"))


def waiting(function, *args):
    return lambda: wait_for(function(*args))


def network(width):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(width, "tanh") for _ in range(2)]
    return keras.Sequential([keras.Input((width,)), *hidden, layers.Dense(1)])


def portable_update(model, optimizer):
    @mg.jit
    def update(x, y):
        loss, grads = mg.value_and_grad(lambda: ops.mean(ops.square(model(x) - y)), wrt=model)()
        optimizer.apply(grads, model.trainable_weights)
        return loss

    return update


def update_by_hand(model, optimizer):
    """As Keras's guides to custom loops write it for this backend."""
    weights = model.trainable_weights
    optimizer.build(weights)

    def on_tensorflow(x, y):
        with tf.GradientTape() as tape:
            loss = ops.mean(ops.square(model(x) - y))
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    def on_torch(x, y):
        model.zero_grad()
        (loss := ops.mean(ops.square(model(x) - y))).backward()
        with torch.no_grad():
            optimizer.apply([each.value.grad for each in weights], weights)
        return loss

    if BACKEND in ("torch", "tensorflow"):
        return on_torch if BACKEND == "torch" else tf.function(on_tensorflow)

    @own_jit
    def pure(values, moments, x, y):
        def loss_of(values):
            return ops.mean(ops.square(model.stateless_call(values, [], x)[0] - y))

        loss, grads = (jax if BACKEND == "jax" else mx).value_and_grad(loss_of)(values)
        return loss, *optimizer.stateless_apply(moments, grads, values)

    state = [[each.value for each in group] for group in (weights, optimizer.variables)]

    def on_values(x, y):
        loss, *state[:] = pure(*state, x, y)
        if BACKEND == "mlx":  # Or else it would compute the last update only in the next round.
            mx.async_eval(loss, state)
        return loss

    return on_values


def on_updates(size, width, rows):
    x, y = normal(rows, width), normal(rows, 1)
    makers = portable_update, update_by_hand
    updates = [make(network(width), keras.optimizers.Adam()) for make in makers]
    losses = [[ops.convert_to_numpy(update(x, y)) for _ in range(3)] for update in updates]
    np.testing.assert_allclose(*losses, rtol=1e-3)  # They are the same update.

    def ten_of(update):
        return waiting(lambda: [update(x, y) for _ in range(10)])

    seconds = race(dict(enumerate(map(ten_of, updates))), seconds=6)
    target = 1.15 if BACKEND == "torch" else 1.1
    report(f"mg.jit, {size} / by hand", *seconds.values(), at_most=target)


def own_scan(step, carry, xs):
    if BACKEND == "jax":
        return jax.lax.scan(step, carry, xs)
    if BACKEND == "tensorflow":
        return tf.scan(lambda pair, x: step(pair[0], x), xs, (carry, carry))
    if BACKEND == "mlx":
        return ops.scan(step, carry, xs)
    ys = []
    for x in xs.unbind():
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def own_gradient(f):
    def gradient(w, *others):
        if BACKEND == "tensorflow":
            with tf.GradientTape() as tape:
                tape.watch(w)
                y = f(w, *others)
            return tape.gradient(y, w)
        w = w.detach().requires_grad_()
        return torch.autograd.grad(f(w, *others), w)[0]

    return jax.grad(f) if BACKEND == "jax" else mx.grad(f) if BACKEND == "mlx" else gradient


def own_jit(f):
    if BACKEND == "mlx":
        return mx.compile(f)
    return jax.jit(f) if BACKEND == "jax" else tf.function(f) if BACKEND == "tensorflow" else f


def recurrence(scan):
    def total(w, xs):
        def step(state, x):
            state = ops.tanh(ops.matmul(state, w) + x)
            return state, state

        return ops.sum(scan(step, ops.zeros_like(xs[0]), xs)[1])

    return total


def on_scans(size, length, rows, width):
    w, xs = normal(width, width) / (2 * width**0.5), normal(length, rows, width)
    ours, theirs = recurrence(mg.scan), recurrence(own_scan)
    for title, pair in (("", (ours, theirs)), (" gradient", (mg.grad(ours), own_gradient(theirs)))):
        runs = [waiting(own_jit(each), w, xs) for each in pair]
        found, wanted = (ops.convert_to_numpy(run()) for run in runs)
        np.testing.assert_allclose(found, wanted, atol=1e-3 * np.abs(wanted).max())
        seconds = race(dict(enumerate(runs)), seconds=4)
        report(f"mg.scan{title}, {size} / the engine's loop", *seconds.values(), at_most=1.1)


def on_compiling():
    """The first call less the second, which is what compiling took. torch and MLX trace no loop."""

    def seconds_for(length):
        w, xs, times = normal(8, 8) / 8, normal(length, 2, 8), []
        run = waiting(mg.jit(mg.grad(recurrence(mg.scan))), w, xs)
        for _ in range(2):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return times[0] - times[1]

    pairs = [(seconds_for(10_000), seconds_for(100)) for _ in range(6)][1:]
    report("Compiling a scan's gradient, 10,000 steps / 100", *zip(*pairs, strict=True), at_most=2)


def simulation(size, checkpoint):
    """The gradient by the stiffness of a ring of pendulums on springs, after 1,024 steps."""

    def energy(stiffness, angles):
        def step(state, _):
            angles, speeds, *carried = state
            pull = ops.sin(ops.roll(angles, 1, 0) - angles)
            speeds = speeds + 0.01 * (
                [*carried, stiffness][0] * (pull - ops.roll(pull, -1, 0)) - ops.sin(angles)
            )
            return (angles + 0.01 * speeds, speeds, *carried), None

        # On MLX, a checkpoint saves nothing if it closes over a differentiated tensor.
        first = angles, ops.zeros_like(angles), *[stiffness] * (BACKEND == "mlx")
        (_, speeds, *_), _ = mg.scan(step, first, length=1024, checkpoint=checkpoint)
        return ops.mean(ops.square(speeds))

    return waiting(mg.jit(mg.grad(energy)), 1.0, normal(size))


def on_memory(size):
    """By default the C allocator keeps some freed blocks. With this setting it returns them."""
    for kind, setting in (("held", {}), ("in use", {"MALLOC_MMAP_THRESHOLD_": "16384"})):
        commands = [[sys.executable, __file__, str(size), str(every)] for every in (32, 0)]
        environment = os.environ | NO_POOL | setting
        peaks = [float(subprocess.check_output(x, env=environment)) for x in commands]
        report(f"checkpoint=32, {size:,} pendulums, memory {kind} / none", *peaks, at_most=0.1)
        print(f"{BACKEND:<11}  peak MB: {peaks[0]:.0f}, {peaks[1]:.0f}")


def on_checkpoints(size):
    on_memory(size)
    seconds = race({every: simulation(size, every) for every in (32, None)}, seconds=6)
    report(f"checkpoint=32, {size:,} pendulums, time / none", *seconds.values(), at_most=1.6)


def peak_of(size, every):
    """In a new process, and after the first call, whose compiler takes memory of its own."""
    (run := simulation(size, every or None))()
    return gpu_peak_megabytes() or peak_megabytes(run)


if __name__ == "__main__" and sys.argv[1:]:
    print(peak_of(*map(int, sys.argv[1:])))
elif __name__ == "__main__":
    on_updates("small", width=64, rows=64)
    on_updates("large", width=512, rows=1024)
    on_scans("small", length=100, rows=8, width=16)
    on_scans("large", length=200, rows=64, width=256)
    if BACKEND in ("jax", "tensorflow"):
        on_compiling()
    on_checkpoints(8192)
    if BACKEND != "mlx":  # On a CPU, that takes it many minutes.
        on_checkpoints(131_072)
