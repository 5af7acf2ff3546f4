"""An op against the same op written on the engine's own mechanism: steps, calls and start-up."""

import os
import subprocess
import sys
import time

import keras
import numpy as np
from dense_peers import PEERS, network
from harness import BACKEND, race, report, training_steps
from keras import ops

NETWORKS = {"784-512-10": ((784, 512, 10), 128), "50 tiny layers": ((8,) * 51, 8)}


def batch(widths, rows):
    random = np.random.default_rng(0)
    return [random.normal(size=(rows, widths[i])).astype("float32") for i in (0, -1)]


def report_peers(title, seconds, at_most):
    report(f"{title} / by hand", seconds["multigrad"], seconds["by hand"], at_most=at_most)
    for peer in list(seconds)[2:]:
        report(f"  {peer}", seconds[peer], seconds["by hand"])


def steps(name, jit_compile, at_most):
    if BACKEND == "torch":
        import torch

        torch.compiler.reset()  # Past eight variants of Keras's step, Dynamo stops compiling.
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        torch._dynamo.config.recompile_limit = 64
    widths, rows = NETWORKS[name]
    models = {peer: network(peer, widths, jit_compile=jit_compile) for peer in PEERS}
    contenders = {
        peer: training_steps(model, *batch(widths, rows)) for peer, model in models.items()
    }
    kind = "eager" if BACKEND == "torch" and not jit_compile else "compiled"
    report_peers(f"{kind} step, {name}", race(contenders, seconds=20), at_most)


def eager_call(function):
    x, w, b, dy = (ops.ones(shape) / 8 for shape in [(8, 8), (8, 8), (8,), (8, 8)])
    if BACKEND == "jax":
        import jax

        return lambda: jax.block_until_ready(jax.vjp(function, x, w, b)[1](dy))
    if BACKEND == "mlx":
        import mlx.core as mx

        return lambda: mx.eval(mx.vjp(function, [x, w, b], [dy]))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def call():
            with tf.GradientTape() as tape:
                tape.watch([x, w, b])
                y = function(x, w, b)
            return tape.gradient(y, [x, w, b], dy)

        return call
    import torch

    inputs = [each.requires_grad_() for each in (x, w, b)]
    return lambda: torch.autograd.grad(function(*inputs), inputs, dy)


def first_step(peer, name):
    """Seconds for a new model, with a newly declared op, to take its first step."""
    model, data = network(peer, NETWORKS[name][0]), batch(*NETWORKS[name])
    start = time.perf_counter()
    model.train_on_batch(*data)
    return time.perf_counter() - start


def import_milliseconds():
    code = "import keras, time; t = time.perf_counter(); import multigrad; print(time.perf_counter() - t)"
    # An installed package has its bytecode cached, so let the first run write it.
    settings = {"env": os.environ | {"PYTHONDONTWRITEBYTECODE": ""}, "capture_output": True}
    _, *runs = [subprocess.run([sys.executable, "-c", code], **settings) for _ in range(8)]
    return 1e3 * np.median([float(run.stdout) for run in runs])


def main():
    calls = {peer: eager_call(make()) for peer, make in PEERS.items()}
    report_peers("eager 8×8 call, both passes", race(calls, seconds=5), at_most=1.2)
    for name, eager_limit in zip(NETWORKS, (1.05, 1.15), strict=True):
        if BACKEND == "torch":
            steps(name, False, eager_limit)
        steps(name, True if BACKEND == "torch" else "auto", 1.05 if BACKEND == "mlx" else 1.02)
        pairs = [[first_step(peer, name) for peer in list(PEERS)[:2]] for _ in range(5)]
        report(f"first step, {name} / by hand", *np.transpose(pairs), at_most=1.25)
    print(
        f"{BACKEND:<11}import multigrad, after Keras: {import_milliseconds():.0f} ms, target < 100"
    )


if __name__ == "__main__":
    keras.utils.disable_interactive_logging()
    main()
