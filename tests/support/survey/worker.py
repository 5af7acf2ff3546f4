"""Runs cases on the active backend, and saves their arrays."""

import contextlib
import inspect
import json
import re
import sys
import time
import warnings
from pathlib import Path

import multigrad as mg
import keras
import numpy as np
from unfused import leave_kernels_unfused

from survey import known, of_layers, of_ops, of_training  # noqa: F401
from survey.cases import CASES, describe, find

MODULES = (
    "ops ops.image ops.linalg ops.nn ops.numpy random initializers activations layers losses optimizers "
    "optimizers.schedules regularizers constraints"
)
_SUBMODULES = ("optimizers.legacy",)  # Its classes only raise.


def unknown_names():
    """The public names that have no case, are not skipped, and are no other name for one that is."""
    names = [*CASES, *" ".join(known.SKIPPED.values()).split()]
    seen = {id(find(name)) for name in names}
    public = [
        f"{module}.{x}" for module in MODULES.split() for x in dir(find(module)) if x[0] != "_"
    ]
    walked = {*MODULES.split(), *_SUBMODULES}
    return [
        x
        for x in public
        if id(find(x)) not in seen and not (inspect.ismodule(find(x)) and x in walked)
    ]


def main(file, pattern, *flags):
    warnings.simplefilter("ignore")
    leave_kernels_unfused()
    if "float64" in flags:
        mg.use_float64()
    arrays, errors, seconds = {}, {}, {}
    with mg.portable(0) if "portable" in flags else contextlib.nullcontext():
        for name in filter(re.compile(pattern).search, CASES):
            keras.utils.set_random_seed(0)
            start = time.perf_counter()
            try:
                results = CASES[name]("eager" not in flags)
            except Exception as error:
                results = {"error": describe(error)}
            if "error" in results:
                errors[name] = str(results.pop("error"))
            arrays |= {f"{name}|{label}": array for label, array in results.items()}
            seconds[name] = time.perf_counter() - start
    np.savez(file, **arrays)
    notes = {"errors": errors, "seconds": seconds, "unknown": unknown_names()}
    Path(f"{file}.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    main(*sys.argv[1:])
