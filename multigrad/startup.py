"""Gets Keras imported with an engine that exists, or says how to."""

import importlib.util
import json
import os
import sys
from pathlib import Path

# Each with the package that lets Keras run on it.
ENGINES = {"jax": "jax", "torch": "torch", "tensorflow": "tensorflow", "mlx": "keras_mlx"}
# Without these, an engine takes most of a GPU's memory as it starts, and leaves none for another.
GROW_ON_DEMAND = {
    "jax": ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    "tensorflow": ("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
}


def is_installed(package: str) -> bool:
    """A plain folder of that name, such as one of a script's outputs, does not count."""
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def installed_engines() -> list[str]:
    return [name for name, package in ENGINES.items() if is_installed(package)]


def install_command(engine: str) -> str:
    return f'pip install "multigrad-keras[{engine}]"'


def is_command() -> bool:
    """Whether this process is the `multigrad` command, which must start without Keras."""
    program = sys.argv[0] if getattr(sys, "argv", None) else ""
    if program == "-m":  # Python is still locating the module, which precedes its arguments.
        return sys.orig_argv[-len(sys.argv)] in ("multigrad", "-mmultigrad")
    return Path(program).name in ("multigrad", "multigrad.exe")


def choose_engine() -> None:
    """Sets `KERAS_BACKEND` if Keras would otherwise start on an engine that is missing."""
    if "keras" in sys.modules:
        return
    requested = os.environ.get("KERAS_BACKEND")
    wanted = requested or _configured_engine()
    installed = installed_engines()
    if wanted in installed or wanted not in ENGINES:
        return
    if len(installed) == 1 and not requested:
        os.environ["KERAS_BACKEND"] = installed[0]
        return
    choices = " or ".join(f"KERAS_BACKEND={name}" for name in installed)
    remedy = f"Set {choices}, or run" if installed else "Run"
    raise ImportError(
        f"Keras is set to use {wanted}, which is not installed. "
        f"{remedy} `{install_command(wanted)}`."
    )


def _configured_engine() -> str:
    home = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
    try:
        return json.loads((home / "keras.json").read_text("utf-8"))["backend"]
    except (OSError, ValueError, KeyError):
        return "tensorflow"
