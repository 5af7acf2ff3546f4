"""Holds the source to the rules in docs/architecture.md."""

import ast
import graphlib

from support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "multigrad").rglob("*.py")
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def test_the_package_imports_no_engine():
    roots = {name.split(".")[0] for path in MODULES.values() for name in imports(path)}
    assert "keras" in roots
    assert not [root for root in roots if root.endswith(("jax", "torch", "tensorflow"))]


def test_imports_run_one_way():
    graph = {name: set(imports(path)) & set(MODULES) for name, path in MODULES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.
    for name, used in graph.items():
        if name.startswith("multigrad.core"):
            assert all(each.startswith("multigrad.core") for each in used), name


def test_plugins_use_only_the_contract():
    used = {name for path in (ROOT / "backends").rglob("*.py") for name in imports(path)}
    ours = {name for name in used if name.split(".")[0] == "multigrad"}
    assert ours == {"multigrad.extend", "multigrad.extend._bundled"}
