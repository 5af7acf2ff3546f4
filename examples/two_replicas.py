"""Two replicas on one CPU, by each engine's own distribution."""

import contextlib
import os
import socket
import subprocess
import sys

import keras
import numpy as np


class Replica:
    """What a script needs to know of the replica that runs it. torch and MLX run it twice."""

    def __init__(self, rank=0, processes=1):
        self.rank, self.processes = rank, processes

    def own(self, rows, batch_size):
        """This process's part of each batch."""
        parts = rows.reshape(-1, self.processes, batch_size // self.processes, *rows.shape[1:])
        return np.concatenate(parts[:, self.rank])

    def fit(self, model, x, y, batch_size, **kwargs):
        x, y = self.own(x, batch_size), self.own(y, batch_size)
        size = batch_size // self.processes
        return model.fit(x, y, batch_size=size, shuffle=False, verbose=0, **kwargs)


def split_the_cpu():
    """Hides any GPU, too. Call this before the first tensor is made."""
    if keras.config.backend() == "jax":
        import jax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
    elif keras.config.backend() == "tensorflow":
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], halves
        )
    elif keras.config.backend() == "torch":
        import torch

        if torch.cuda.is_available():  # Keras chose it on import, so start again.
            os.execve(sys.executable, sys.orig_argv, {**os.environ, "CUDA_VISIBLE_DEVICES": ""})


@contextlib.contextmanager
def two_replicas():
    """Models made in this block train on two replicas."""
    if keras.config.backend() == "jax":
        with keras.distribution.DataParallel(devices=["cpu:0", "cpu:1"]).scope():
            yield Replica()
    elif keras.config.backend() == "tensorflow":
        import tensorflow as tf

        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            yield Replica()
    elif keras.config.backend() == "mlx":
        with _two_processes() as (rank, ports):
            keras.distribution.initialize(",".join(f"127.0.0.1:{x}" for x in ports), 2, rank)
            with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
                yield Replica(rank, 2)
    else:
        from torch import distributed

        if tuple(map(int, keras.version().split(".")[:2])) < (3, 16):
            sys.exit("On torch, replicas need Keras 3.16 or later.")
        with _two_processes() as (rank, ports):  # Keras then uses DDP by itself.
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=ports[0])
            keras.distribution.initialize(num_processes=2, process_id=rank)
            yield Replica(rank, 2)
            distributed.destroy_process_group()


@contextlib.contextmanager
def _two_processes():
    """Starts this script a second time, as `torchrun` would. Gives the rank, and a free port for each."""
    other, rank = None, int(os.environ.get("RANK", 0))
    if "RANK" not in os.environ:
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            os.environ["PORTS"] = f"{a.getsockname()[1]} {b.getsockname()[1]}"
        other = subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "RANK": "1"})
    try:
        yield rank, os.environ["PORTS"].split()
        if other is not None and other.wait():
            sys.exit("The second process failed.")
    finally:
        if other is not None:
            other.kill()
