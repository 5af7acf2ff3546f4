"""Runs the Python blocks of a page of the manual, in order."""

import re
import sys
import types

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_page(page, tmp_path, monkeypatch, missing_engines=()):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in BLOCK.findall(page.read_text("utf-8")):
        if not any(f"import {name}" in block for name in missing_engines):
            exec(compile(block, page.name, "exec"), vars(module))
