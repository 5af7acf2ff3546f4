"""How recorded values travel: a folder of `.npy` files, and a list of their names. No pickle."""

import json
import os
from pathlib import Path

import numpy as np

FOLDER_VARIABLE = "MULTIGRAD_RECORDS"
FITS = "fits"  # A subfolder, which counts only if the script has recorded nothing itself.


def write(folder: Path, index: int, name: str, value: np.ndarray, backend: str) -> None:
    (folder / "backend").write_text(backend, "utf-8")
    file = f"{os.getpid()}-{index}"  # A forked child counts on from the same index as its parent.
    np.save(folder / f"{file}.npy", value, allow_pickle=False)
    with (folder / "names.jsonl").open("a", encoding="utf-8") as names:
        names.write(json.dumps([file, name]) + "\n")


def backend_of(folder: Path) -> str | None:
    """The backend that the values came from, if there are any."""
    return (folder / "backend").read_text("utf-8") if (folder / "backend").exists() else None


def read(folder: Path) -> dict[str, np.ndarray]:
    """Returns the values in the order recorded. A repeated name gets a number."""
    if not (folder / "names.jsonl").exists():
        folder /= FITS
    listing = folder / "names.jsonl"
    values: dict[str, np.ndarray] = {}
    counts: dict[str, int] = {}
    for line in listing.read_text("utf-8").splitlines() if listing.exists() else []:
        file, name = json.loads(line)
        key = name
        while key in values:
            counts[name] = counts.get(name, 1) + 1
            key = f"{name} #{counts[name]}"
        values[key] = np.load(folder / f"{file}.npy", allow_pickle=False)
    return values
