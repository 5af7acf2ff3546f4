"""Runs Python once per backend, since Keras allows one backend per process."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import numpy as np
from multigrad.compare import records
from multigrad.startup import ENGINES, is_installed


@dataclasses.dataclass
class Outcome:
    problem: str | None
    output: str
    values: dict[str, np.ndarray]


def plugins() -> dict[str, bool]:
    """Maps the backend of each plugin to whether its engine is installed."""
    names = sorted(metadata.entry_points(group="multigrad.backends").names)
    return {name: is_installed(ENGINES.get(name, name)) for name in names}


def run(backend: str, arguments: Sequence[str], timeout: float | None) -> Outcome:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        environment = {**os.environ, "KERAS_BACKEND": backend, records.FOLDER_VARIABLE: folder}
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(timeout)
            problem = f"crashed with exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"timed out after {timeout:g} s"
        finally:
            _kill_with_children(process)
        if not problem and (used := records.backend_of(Path(folder))) not in (backend, None):
            problem = (
                f"was replaced by {used} in the script. Set KERAS_BACKEND with "
                "`os.environ.setdefault`, or not at all"
            )
        log.seek(0)
        values = {} if problem else records.read(Path(folder))
        return Outcome(problem, log.read().decode(errors="replace"), values)


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Windows has no groups; or none is left.
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
