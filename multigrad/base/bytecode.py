"""The names that a function's code uses, and whose code it is."""

import contextlib
import dis
import functools
import inspect
import itertools
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from multigrad.base.keras_internals import is_ours

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_SITES = frozenset({"site-packages", "dist-packages"})
_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_ADDING = ("append", "add", "extend")
CALLED = "()"


class Names(NamedTuple):
    """What some code, and the code nested in it, may read and write.

    Adding to a collection, as in `log.append(x)`, writes `log` and doesn't read it. Nor does it
    count as a read when code finds in `self.size` what it has just put there.

    Attributes:
        reads: Attributes, and any string that could name one. One of `self` is there as "self.name" too.
        writes: Attributes.
        outer_reads: Each global or closed-over name, with the attributes that follow it, as in
            `("np", "random", "normal")`. A call with no arguments ends in `CALLED`.
        outer_writes: Global or closed-over names.
        advanced: The last name in each argument of `next`.
    """

    reads: frozenset[str]
    writes: frozenset[str]
    outer_reads: frozenset[tuple[str, ...]]
    outer_writes: frozenset[str]
    advanced: frozenset[str]


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    reads, writes, outer_writes, advanced = set[str](), set[str](), set[str](), set[str]()
    outer_reads, set_first, has_branched = set[tuple[str, ...]](), set[str](), False
    for index, step in enumerate(steps):
        later = map(steps.__getitem__, range(index + 1, len(steps)))
        path = [each.argval for each in itertools.takewhile(_loads_attribute, later)]
        only_adds = len(path) == 1 and path[0] in _ADDING
        is_of_self = _last_name(steps[index - 1]) == "self"
        has_branched = has_branched or "JUMP" in step.opname or step.opname == "FOR_ITER"
        if step.opname == "STORE_ATTR":
            writes.add(step.argval)
            set_first.update([step.argval] if is_of_self and not has_branched else [])
        elif _loads_attribute(step) and is_of_self and step.argval in set_first:
            continue
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            outer_writes.add(step.argval)
        elif _loads_attribute(step):
            (writes if only_adds else reads).add(step.argval)
            reads.update([f"self.{step.argval}"] if is_of_self else [])
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and only_adds:
            outer_writes.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            after = steps[index + 1 + len(path)]
            is_called = after.opname == "CALL" and after.arg == 0
            outer_reads.add((step.argval, *path, *[CALLED] * is_called))
        if (steps[index - 1].opname, steps[index - 1].argval) == ("LOAD_GLOBAL", "next"):
            advanced.add([_last_name(step), *path][-1])
    if {"getattr", "hasattr", "setattr"}.intersection(code.co_names):
        for names_set in (reads, writes):  # Such an attribute may not exist yet.
            names_set.update(each for each in code.co_consts if isinstance(each, str))
    nested = [names_in(each) for each in code.co_consts if inspect.iscode(each)]
    own = (reads, writes, outer_reads, outer_writes, advanced)
    names = Names(*(frozenset().union(*parts) for parts in zip(own, *nested, strict=True)))
    # Nested code closes over these locals, which a global may share a name with.
    return names._replace(
        outer_reads=frozenset(x for x in names.outer_reads if x[0] not in code.co_cellvars),
        outer_writes=names.outer_writes.difference(code.co_cellvars),
    )


def _last_name(step: dis.Instruction) -> Any:
    """Returns the last name that an instruction loads. From Python 3.13, one may load two locals."""
    return step.argval[-1] if step.opname.count("FAST") == 2 else step.argval


def _loads_attribute(step: dis.Instruction) -> bool:
    return step.opname in _ATTRIBUTE_LOADS


@functools.lru_cache(1024)
def is_installed(module: str | None) -> bool:
    """Whether a module is Python's own, ours, or an installed package's."""
    root = (module or "").partition(".")[0]
    if root in sys.builtin_module_names or is_ours(root):
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return root != "__main__" and isinstance(file, str) and _is_installed_file(file, root)


@functools.cache
def _is_installed_file(file: str, root: str) -> bool:
    """Whether an installer put the file there, even in a folder that `.pth` or `PYTHONPATH` adds."""
    path = Path(file)
    if file.startswith(_INSTALLED) or not _SITES.isdisjoint(path.parts):
        return True
    tops = (each for each in (path, *path.parents) if each.name.partition(".")[0] == root)
    return any(top.name in _installed_in(top.parent) for top in tops)


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """Returns the top-level names that an installer put in the folder, as by `pip install --target`."""
    names = set[str]()
    for record in folder.glob("*.dist-info/RECORD"):
        with contextlib.suppress(OSError):
            lines = record.read_text("utf-8", "replace").splitlines()
            names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return frozenset(names)
