"""Holds the source to the rules in docs/architecture.md."""

import ast
import graphlib
import re

from multigrad import extend
from support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "multigrad").rglob("*.py")
}
# Each may import from its own level, and from those before it.
LEVELS = [
    ["startup", "compare", "cli", "__main__"],
    ["base"],
    ["engine"],
    ["variables"],
    ["core"],
    ["transforms"],
    ["host", "foreign", "layers", "ops", "random", "callbacks", "optimizers", "training"],
    ["views", "parametrizations"],
    ["drivers", "explain", "stock", "testing", "extend"],
    [""],
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def test_the_package_imports_no_engine():
    roots = {name.split(".")[0] for path in MODULES.values() for name in imports(path)}
    assert "keras" in roots
    assert not [root for root in roots if root.endswith(("jax", "torch", "tensorflow", "mlx"))]


def part_of(module):
    return "".join(module.split(".")[1:2])


def test_imports_run_one_way():
    graph = {name: set(imports(path)) & set(MODULES) for name, path in MODULES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.
    level = {part: index for index, parts in enumerate(LEVELS) for part in parts}
    for name, used in graph.items():
        assert all(level[part_of(each)] <= level[part_of(name)] for each in used), name


def test_the_command_and_the_algorithms_need_no_keras():
    starts = ("multigrad.optimizers.methods", "multigrad.cli", "multigrad.compare")
    pending = [name for name in MODULES if name.startswith(starts)]
    assert len(pending) > len(starts)
    while pending:
        used = set(imports(MODULES[name := pending.pop()]))
        assert not [each for each in used if each.startswith("keras")], name
        pending += used & set(MODULES)


def test_one_module_reads_keras_internals_and_one_reads_frames():
    def modules_with(pattern):
        return [name for name, x in MODULES.items() if re.search(pattern, x.read_text("utf-8"))]

    assert modules_with(r"(from|import) keras\.src") == ["multigrad.base.keras_internals"]
    frames = r"currentframe|_getframe|_current_frames|inspect\.stack|\.f_\w+"
    assert modules_with(frames) == ["multigrad.base.frames"]


def test_plugins_use_only_the_contract():
    used = {name for path in (ROOT / "backends").rglob("*.py") for name in imports(path)}
    ours = {name for name in used if name.split(".")[0] == "multigrad"}
    assert ours == {"multigrad.extend"}


def test_plugins_use_each_name_that_they_are_given():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "backends").rglob("*.py"))
    assert not [name for name in extend.__all__ if not re.search(rf"\b{name}\b", source)]


def files_with(pattern):
    paths = [*MODULES.values(), *(ROOT / "backends").rglob("*.py")]
    return {path.name for path in paths if re.search(pattern, path.read_text("utf-8"))}


def test_the_mode_is_the_only_state_of_a_thread():
    assert files_with(r"contextvars|threading\.local") == {"mode.py"}


def test_hooks_are_declared_only_in_the_table():
    assert files_with(r"\bHook\(") == {"hooks.py"}
