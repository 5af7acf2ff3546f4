"""Runs the Python blocks of each page, in order, and the examples in the docstrings."""

import doctest
import importlib
import pkgutil
import re

import multigrad as mg
import keras
import numpy as np
import pytest
from multigrad.stock import switch
from pages import BLOCK, run_page
from support import BACKEND, ENGINES, ROOT
from sweeps import sweep_on

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8")) and page.stem != "recipes"],
    ids=lambda page: page.name,
)
@sweep_on(
    "jax",
    "checking.md",
    "implicit.md",
    "inside-a-model.md",
    "portable.md",
    "transforms.md",
    "optimizers.md",
)
@sweep_on(
    "tensorflow",
    "custom-loops.md",
    "implicit.md",
    "optimizers.md",
    "tutorial.md",
    "solvers.md",
    "ready-made-ops.md",
    "plugins.md",
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    # A block that imports another engine runs on that backend, and one for ONNX or Hugging Face with
    # those tests.
    try:
        run_page(page, tmp_path, monkeypatch, {*ENGINES, "onnxruntime", "peft"} - {BACKEND})
    finally:
        while switch._open:  # A page may call `mg.portable` for good.
            switch._open[-1].close()


@pytest.mark.slow
@sweep_on("jax tensorflow")
def test_the_examples_in_docstrings_run(monkeypatch):
    # doctest finds functions and classes by itself, but not ops.
    of_ops = {name: getattr(mg.ops, name).__doc__ for name in mg.ops.__all__}
    of_ops["guided_relu"] = mg.explain.guided_relu.__doc__
    monkeypatch.setattr(mg.ops, "__test__", of_ops, raising=False)
    names = {"mg": mg, "keras": keras, "ops": keras.ops, "np": np}
    modules = [each.name for each in pkgutil.walk_packages(mg.__path__, "multigrad.")]
    results = [
        doctest.testmod(importlib.import_module(name), globs=names)
        for name in modules
        if not name.endswith("__main__")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text("utf-8"))):
        assert (page.parent / target).exists(), target
