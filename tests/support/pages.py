"""Runs the Python blocks of a page of the manual, in order."""

import re
import sys
import types

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_page(page, tmp_path, monkeypatch, missing_engines=()):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        if not any(f"import {name}" in block[1] for name in missing_engines):
            # With this, an error gives the line of the page.
            padding = "\n" * text.count("\n", 0, block.start(1))
            exec(compile(padding + block[1], str(page), "exec"), vars(module))
