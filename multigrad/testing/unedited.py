"""Runs a script for `multigrad compare --portable`."""

import itertools
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from multigrad.base.hooks import FITS
from multigrad.engine.precision import use_float64
from multigrad.stock.switch import portable
from multigrad.testing.recording import record_fit


def main() -> None:
    """The command line is a seed, whether to use float64, the script, and its arguments."""
    _, seed, is_wide, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    if is_wide == "True":
        use_float64()
    portable(int(seed))
    numbers = itertools.count(1)

    def fit(proceed: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        history = proceed(model, *args, **kwargs)
        record_fit(f"fit {next(numbers)}", model, history.history)
        return history

    FITS.always(fit)
    runpy.run_path(sys.argv[0], run_name="__main__")
