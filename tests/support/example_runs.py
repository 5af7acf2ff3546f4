"""Trains each example once per backend. Its figures and its agreement are tested on those runs."""

import contextlib
import functools
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import multigrad as mg
from multigrad.compare import records
from support import ROOT, python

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
        mg.testing.record(name, 0)  # Marks where its values begin.
        sys.argv = [name, *map(str, arguments)]
        with open(f"{name}.txt", "w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
