"""Runs the workers, and compares what they saved."""

import collections
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from survey.known import IN_FLOAT32, OPEN


class Report(NamedTuple):
    """By case: how it differs, and the error of each backend that has one. An error is not silent."""

    count: int
    differences: dict
    accepted: dict
    errors: dict
    unknown: list


def survey(backends, pattern="", flags=(), folder=None):
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(3) as pool:
        files = [Path(folder or scratch, f"{backend}.npz") for backend in backends]
        list(pool.map(lambda file: _run(file, pattern, flags), files))
        return compare(files, "float64" in flags)


def _run(file, pattern, flags):
    done = subprocess.run(
        [sys.executable, "-m", "survey.worker", file, pattern, *flags],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "KERAS_BACKEND": file.stem},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def compare(files, is_wide):
    cases, errors = collections.defaultdict(dict), collections.defaultdict(dict)
    for file in files:
        notes = json.loads(Path(f"{file}.json").read_text())
        for name, error in notes["errors"].items():
            errors[name][file.stem] = error
        with np.load(file) as arrays:
            for key, array in arrays.items():
                name, label = key.split("|")
                cases[name].setdefault(file.stem, {})[label] = array
    found = {}
    for name, runs in cases.items():
        if text := difference(runs, 1e-9 if is_wide and not re.match(IN_FLOAT32, name) else 1e-4):
            found[name] = text
    accepted = {name: found.pop(name) for name in OPEN if name in found}
    return Report(len(notes["seconds"]), found, accepted, dict(errors), notes["unknown"])


def difference(every_run, tolerance):
    labels = dict.fromkeys(label for arrays in every_run.values() for label in arrays)
    texts = []
    for label in labels:
        # A backend may have raised an error for the gradients alone.
        runs = {
            x: y for x, y in every_run.items() if label in y or not label.startswith("gradient")
        }
        shapes = {
            backend: label in arrays and arrays[label].shape for backend, arrays in runs.items()
        }
        if len(set(shapes.values())) > 1:
            texts.append(f"{label}: shapes {shapes}")
            continue
        values = [arrays[label].astype(float).ravel() for arrays in runs.values()]
        points = next(iter(runs.values())).get("at")
        # A sum is rounded like its largest term, which an entry on its own is not. Its weight is up to 3.
        finite = np.concatenate(values)[np.isfinite(np.concatenate(values))]
        scale = 3 if points is not None else max(1, min(abs(finite).max(initial=0), 100))
        agree = [
            np.isclose(a, b, tolerance, scale * tolerance / 10, equal_nan=True)
            for a, b in itertools.combinations(values, 2)
        ]
        wrong = np.flatnonzero(~np.all(agree, 0)) if agree else []
        for index in wrong[: 1 if points is None else 4]:
            where = f"{len(wrong)} of {values[0].size}" if points is None else f"at {points[index]}"
            numbers = " ".join(f"{x[:2]} {y[index]:.9g}" for x, y in zip(runs, values, strict=True))
            texts.append(f"{label} ({where}): {numbers}")
    return "; ".join(texts)
