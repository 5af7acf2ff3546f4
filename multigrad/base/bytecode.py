"""The names that a function's code uses, and whose code it is."""

import dis
import functools
import inspect
import itertools
import site
import sys
import sysconfig
from types import CodeType
from typing import NamedTuple

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_ADDING = ("append", "add", "extend")
CALLED = "()"


class Names(NamedTuple):
    """What some code, and the code nested in it, may read and write.

    Adding to a collection, as in `log.append(x)`, writes `log` and doesn't read it.

    Attributes:
        reads: Attributes, and any string that could name one.
        writes: Attributes.
        outer_reads: Each global or closed-over name, with the attributes that follow it, as in
            `("np", "random", "normal")`. A call with no arguments ends in `CALLED`.
        outer_writes: Global or closed-over names.
    """

    reads: frozenset[str]
    writes: frozenset[str]
    outer_reads: frozenset[tuple[str, ...]]
    outer_writes: frozenset[str]


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    reads, writes, outer_writes = set[str](), set[str](), set[str]()
    outer_reads = set[tuple[str, ...]]()
    for index, step in enumerate(steps):
        later = map(steps.__getitem__, range(index + 1, len(steps)))
        path = [each.argval for each in itertools.takewhile(_loads_attribute, later)]
        only_adds = len(path) == 1 and path[0] in _ADDING
        if step.opname == "STORE_ATTR":
            writes.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            outer_writes.add(step.argval)
        elif _loads_attribute(step):
            (writes if only_adds else reads).add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and only_adds:
            outer_writes.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            after = steps[index + 1 + len(path)]
            path += [CALLED] * (after.opname == "CALL" and after.arg == 0)
            outer_reads.add((step.argval, *path))
    if {"getattr", "hasattr", "setattr"}.intersection(code.co_names):
        reads.update(each for each in code.co_consts if isinstance(each, str))
    nested = [names_in(each) for each in code.co_consts if inspect.iscode(each)]
    own = (reads, writes, outer_reads, outer_writes)
    return Names(*(frozenset().union(*parts) for parts in zip(own, *nested, strict=True)))


def _loads_attribute(step: dis.Instruction) -> bool:
    return step.opname in _ATTRIBUTE_LOADS


@functools.lru_cache(1024)
def is_installed(module: str | None) -> bool:
    """Whether a module is Python's own, ours, or an installed package's."""
    root = (module or "").partition(".")[0]
    if root in sys.builtin_module_names or root.startswith("multigrad"):
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return root != "__main__" and isinstance(file, str) and file.startswith(_INSTALLED)
