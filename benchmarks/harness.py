"""Times peers side by side, in interleaved rounds, and prints their ratios."""

import ctypes
import gc
import itertools
import random
import resource
import sys
import threading
import time
from pathlib import Path

import keras
import numpy as np
from keras import ops

BACKEND = keras.config.backend()
# With oneDNN, TensorFlow keeps large blocks in a pool, so a run that follows another would seem to need none.
NO_POOL = {"TF_ENABLE_ONEDNN_OPTS": "0"}


def wait_for_gpu():
    """torch queues its work. On JAX and MLX, each contender waits for its own result."""
    if BACKEND == "torch":
        import torch

        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def wait_for(nest):
    """JAX queues its work, and MLX computes nothing until it is asked."""
    if BACKEND == "jax":
        sys.modules["jax"].block_until_ready(nest)
    elif BACKEND == "mlx":
        sys.modules["mlx.core"].eval(nest)
    return nest


def race(contenders, seconds=10, rounds=5):
    """Takes functions by name, and returns the time that each took in each round.

    Many short rounds cancel a machine's drift better than a few long ones. It runs for the given
    seconds, and at least the given rounds, each in a new order.
    """
    for function in contenders.values():
        function()  # Compiles.
    wait_for_gpu()
    times = {name: [] for name in contenders}
    order, end = random.Random(0), time.perf_counter() + seconds
    for index in itertools.count():
        if index >= rounds and time.perf_counter() > end:
            break
        for name in order.sample(list(contenders), len(contenders)):
            start = time.perf_counter()
            contenders[name]()
            wait_for_gpu()
            times[name].append(time.perf_counter() - start)
    return {name: np.array(values) for name, values in times.items()}


# CPython keeps frames in chunks of 16 KB, and maps and unmaps one whenever a call crosses an edge. Whichever
# peer has a hot loop there takes up to twice as long. A frame this large opens a chunk with room for all.
race.__code__ = race.__code__.replace(co_stacksize=2**15)


def report(title, ours, theirs, at_most=None, at_least=None):
    """Prints the median ratio over the rounds, its quartiles, and how it meets its target."""
    low, median, high = np.percentile(np.divide(ours, theirs), [25, 50, 75])
    verdict = ""
    if at_most is not None:
        verdict = f"target ≤ {at_most}: {'met' if median <= at_most else 'MISSED'}"
    if at_least is not None:
        verdict = f"target ≥ {at_least}: {'met' if median >= at_least else 'MISSED'}"
    print(f"{BACKEND:<11}{title:<62}{median:6.2f} ({low:.2f}-{high:.2f})  {verdict}", flush=True)


def training_steps(model, x, y, steps=2):
    """Returns a function that runs the compiled step of `fit`, without its data pipeline."""
    model.train_on_batch(x, y)
    batch = ops.convert_to_tensor(x), ops.convert_to_tensor(y)
    step = model.train_function
    if BACKEND in ("jax", "mlx"):
        groups = (model.trainable_variables, model.non_trainable_variables)
        groups += (model.optimizer.variables, model.metrics_variables)
        state = [tuple([variable.value for variable in group] for group in groups)]

        def run():
            for _ in range(steps):
                logs, state[0] = step(state[0], iter([batch]))
            wait_for((logs, state))

        return run
    if BACKEND == "tensorflow":
        import tensorflow as tf

        batches = iter(tf.data.Dataset.from_tensors(batch).repeat())
        return lambda: [step(batches) for _ in range(steps)]
    return lambda: [step([batch]) for _ in itertools.repeat(None, steps)]


def resident_megabytes():
    """Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def gpu_peak_megabytes():
    """The most that JAX or torch has held on a GPU so far, or 0."""
    if BACKEND == "jax":
        import jax

        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**20
    if BACKEND == "torch":
        import torch

        return torch.cuda.max_memory_allocated() / 2**20 if torch.cuda.is_available() else 0
    return 0


def peak_megabytes(function):
    """The most that the process holds while `function` runs, above what it held before."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    samples = [resident_megabytes()]
    done = threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(resident_megabytes())

    threading.Thread(target=sample, daemon=True).start()
    function()
    done.set()
    return max(samples) - samples[0]


def memory_growth(model, batches=10_000):
    """Megabytes gained between the 1,000th and the last of so many one-row `evaluate` steps."""
    marks = []

    class Watch(keras.callbacks.Callback):
        def on_test_batch_begin(self, batch, logs=None):
            if batch in (1000, batches - 1):
                marks.append(resident_megabytes())

    x = np.ones((batches, *model.input_shape[1:]), "float32")
    model.compile(loss="mse")
    model.evaluate(x, x, batch_size=1, callbacks=[Watch()], verbose=0)
    return marks[1] - marks[0]
