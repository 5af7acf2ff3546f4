"""Runs the Python blocks of each page, in order, and the examples in the docstrings."""

import doctest
import importlib
import pkgutil
import re
import sys
import types

import multigrad as mg
import keras
import numpy as np
import pytest
from support import BACKEND, BACKENDS, ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in BLOCK.findall(page.read_text("utf-8")):
        if any(f"import {name}" in block for name in BACKENDS if name != BACKEND):
            continue  # It runs on that backend.
        exec(compile(block, page.name, "exec"), vars(module))


def with_op_examples(module):
    """doctest finds functions and classes by itself, but not ops."""
    if module is mg.ops:
        module.__test__ = {name: getattr(module, name).__doc__ for name in module.__all__}
    return module


def test_docstrings():
    names = {"mg": mg, "keras": keras, "ops": keras.ops, "np": np}
    modules = [each.name for each in pkgutil.walk_packages(mg.__path__, "multigrad.")]
    results = [
        doctest.testmod(with_op_examples(importlib.import_module(name)), globs=names)
        for name in modules
        if not name.endswith("__main__")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text("utf-8"))):
        assert (page.parent / target).exists(), target
