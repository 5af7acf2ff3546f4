"""Trains each example once per backend. Its figures and its agreement are tested on those runs."""

import contextlib
import functools
import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import multigrad as mg
from multigrad.compare import records
from support import BACKEND, BACKENDS, ROOT, python

ARGUMENTS = {
    "custom_dense.py": [],
    "block_relu.py": ["--epochs", 3],
    "black_box_arm.py": [],
    "quantized_training.py": [],
    "running_state.py": [],
    "flat_optimizer.py": ["--epochs", 2],
    "gan.py": ["--epochs", 10],
    "private_training.py": ["--epochs", 8],
    "phase_retrieval.py": [],
    "neural_ode.py": ["--iterations", 150, "--steps", 1],
    "foreign_code.py": [],
    "cartpole.py": [],
    "spiking_digits.py": ["--epochs", 6],
    "explain.py": ["--epochs", 3],
    "compress.py": [],
    "hyperparameters.py": ["--splits", 1],
    # Last, as it switches to float64.
    "burgers_pinn.py": ["--rounds", 1, "--iterations", 10, "--points", 1000, "--depth", 3],
}

# The five basic jobs run on every backend. Without FULL_SWEEP=1, each other runs only where it is quickest.
BASIC = (
    "custom_dense.py",
    "running_state.py",
    "black_box_arm.py",
    "flat_optimizer.py",
    "block_relu.py",
)
_QUICKEST = {
    "jax": "foreign_code cartpole",
    "tensorflow": "private_training phase_retrieval neural_ode spiking_digits explain compress",
    "torch": "quantized_training gan hyperparameters burgers_pinn",
}


def is_quick(name, backend):
    others = "" if "mlx" in BACKENDS else _QUICKEST[backend]
    return name in BASIC or name.removesuffix(".py") in others.split()


def is_refused(name, backend):
    """It needs float64."""
    return (name, backend) == ("burgers_pinn.py", "mlx")


class Run(NamedTuple):
    output: str
    values: dict
    files: dict


@functools.cache
def runs_on(backend):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Unlike the other tests, these run on XLA as users have it, with its optimizations.
        environment = {records.FOLDER_VARIABLE: name, "XLA_FLAGS": None}
        python(__file__, backend=backend, cwd=folder, **environment)
        recorded, files = records.read(folder), {p.name: p.read_bytes() for p in folder.iterdir()}
    runs = {}
    for name, value in recorded.items():
        if name in ARGUMENTS:
            run = runs[name] = Run(files[f"{name}.txt"].decode(), {}, files)
        else:
            run.values[name] = value
    return runs


if __name__ == "__main__":
    for name, arguments in ARGUMENTS.items():
        if is_refused(name, BACKEND) or not (
            is_quick(name, BACKEND) or os.environ.get("FULL_SWEEP")
        ):
            continue
        mg.testing.record(name, 0)  # Marks where its values begin.
        sys.argv = [name, *map(str, arguments)]
        with open(f"{name}.txt", "w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
