"""Runs the benchmarks, one process at a time, on each installed backend.

python benchmarks/run.py [NAME ...]
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

NAMES = [
    "plain_ops",
    "scaling",
    "host_ops",
    "foreign",
    "stateful",
    "recurrent",
    "training_steps",
    "transforms",
    "custom_loops",
    "optimizers",
    "sharpness",
    "solvers",
    "implicit",
    "dropout",
    "portable",
    "views",
    "ready_made",
]
ON_MLX = ["plain_ops", "custom_loops"]  # The others have no baseline written for it.

if __name__ == "__main__":
    print(f"{'backend':<11}{'ratio':<62}median (quartiles)", flush=True)
    for name in sys.argv[1:] or NAMES:
        backends = [*filter(importlib.util.find_spec, ["jax", "tensorflow", "torch"])]
        backends += ["mlx"] if name in ON_MLX and importlib.util.find_spec("keras_mlx") else []
        for backend in backends:
            command = [sys.executable, Path(__file__).with_name(f"{name}.py")]
            environment = {**os.environ, "KERAS_BACKEND": backend}
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Some start more processes.
            result = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
            if result.returncode:
                sys.exit(result.stderr)
