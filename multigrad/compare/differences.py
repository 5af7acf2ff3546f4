"""Compares what each backend recorded."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np


@dataclasses.dataclass
class Row:
    name: str
    shape: tuple[int, ...] | None = None
    difference: float | None = None
    problem: str | None = None


def compare(runs: Mapping[str, Mapping[str, np.ndarray]], rtol: float, atol: float) -> list[Row]:
    names = dict.fromkeys(name for values in runs.values() for name in values)
    return [_row(name, runs, rtol, atol) for name in names]


def _row(name: str, runs: Mapping[str, Mapping[str, np.ndarray]], rtol: float, atol: float) -> Row:
    if missing := [backend for backend, values in runs.items() if name not in values]:
        return Row(name, problem=f"missing on {', '.join(missing)}")
    arrays = {backend: values[name] for backend, values in runs.items()}
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{array.shape} on {backend}" for backend, array in arrays.items())
        return Row(name, problem=f"another shape: {shapes}")
    row = Row(name, next(iter(arrays.values())).shape)
    if with_nan := [backend for backend, array in arrays.items() if np.isnan(array).any()]:
        row.problem = f"NaN on {', '.join(with_nan)}"
        return row
    row.difference, apart = 0.0, []
    for (first, a), (second, b) in itertools.combinations(arrays.items(), 2):
        unequal = a != b
        exact = a.dtype.kind != "f" and b.dtype.kind != "f"
        a, b = a[unequal].astype(np.float64), b[unequal].astype(np.float64)
        gaps = np.abs(a - b)
        row.difference = max(row.difference, float(gaps.max(initial=0)))
        if (
            (exact and gaps.size)
            or np.any(gaps > atol + rtol * np.minimum(abs(a), abs(b)))
            or np.isinf(gaps).any()
        ):
            apart.append(f"{first} != {second}")
    row.problem = ", ".join(apart) or None
    return row


def table(rows: Sequence[Row]) -> str:
    first = next((row for row in rows if row.problem), None)
    lines = [("value", "shape", "largest difference", "")]
    for row in rows:
        verdict = (row.problem or "ok") + ("  <- first divergence" if row is first else "")
        difference = "-" if row.difference is None else f"{row.difference:.1e}"
        lines.append((row.name, "-" if row.shape is None else str(row.shape), difference, verdict))
    widths = [max(len(line[column]) for line in lines) for column in range(4)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
