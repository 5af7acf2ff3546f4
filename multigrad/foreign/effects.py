"""Finds what a trace of foreign code does to Python values, so that it can be undone or refused."""

import contextlib
import random
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from multigrad.base import nests
from multigrad.base.frames import noting_code
from multigrad.base.keras_internals import FRAMEWORKS
from multigrad.engine.guests import Guest, Traits, Unfit
from multigrad.variables.cells import PLAIN, Cell, Values, put_back
from multigrad.variables.reach import Reach

_DRAWS = "draws random numbers from Python or NumPy"
_SHARED_GENERATORS = (("random", random.random), ("np.random", np.random.random))
_DRAWING_NAMES = {
    name
    for name in (*random.__all__, *dir(np.random.RandomState))
    if name[0].islower() and not name.endswith(("state", "seed"))
} - {"beta", "f", "gamma", "power"}  # Pure code has these too. A draw also names `random`.
_NEVER_DRAW = ("multigrad", "numpy", *FRAMEWORKS, *sys.stdlib_module_names)


class Traced(NamedTuple):
    """What tracing some code has shown.

    Attributes:
        written: The paths of the Python values that the code sets by itself.
        left: The cells in which it leaves tensors.
    """

    traits: Traits
    written: set[str]
    left: list[Cell]


def trace_effects(trace: Callable[[], Traits], reach: Callable[[], Reach], guest: Guest) -> Traced:
    """Traces the code. A first run may fill a cache, so only a change that repeats is an effect.

    If each call will run the Python code, the trace must count for nothing, and is undone. If not, its
    effects would happen only once, and are refused.
    """
    found, shared = reach(), Reach(_SHARED_GENERATORS).cells
    first, at_start, undone = (Values(found.cells) for _ in range(3))
    drawn, generators = Values(shared), Values(shared)
    effect, left, keeps_changes = None, [], False
    try:
        traits = trace()
        written = {cell.path for cell, _, _ in first.changes()}
        may_have_drawn = bool(drawn.changes())
        if written or may_have_drawn or found.has_unseen_changes:
            later = reach()
            left = [x for x in later.cells if any(map(guest.is_traced, nests.flatten(x.get())[0]))]
            effect, again = _trace_again(trace, later, may_have_drawn)
            traits = traits._replace(
                draws=traits.draws or again.draws, effect=traits.effect or again.effect
            )
        keeps_changes = not (guest.runs_python or effect)
    finally:
        put_back([] if keeps_changes else at_start.changes())
    if effect == _DRAWS:
        put_back(generators.changes())
    if effect and not guest.runs_python:
        raise Unfit(
            f"{effect}, but its Python code runs only while it is traced, and not for each call. Pass "
            "random numbers and counters in as inputs."
        )
    if effect and (lasting := undone.changes()):
        raise _cannot_undo(lasting[0][0].path)
    return Traced(traits._replace(effect=traits.effect or effect), written, left)


def _trace_again(
    trace: Callable[[], Traits], reach: Reach, may_have_drawn: bool
) -> tuple[str | None, Traits]:
    """What a second trace does to Python values, if that is an effect, and what else it shows."""
    values = Values(reach.cells)
    try:
        traits, ran = noting_code(trace)
    except Exception:  # It has met a tensor of the first trace.
        return "keeps a tensor from one call for the next", Traits([])
    if path := reach.iterator_advanced_in(ran):
        raise _cannot_undo(path)
    # A data loader's thread may have moved the shared generators, so the code must show a draw too.
    is_drawing = may_have_drawn and any(map(_may_draw, ran, ran.values()))
    if is_drawing or reach.unseeded_generator_in(ran):
        return _DRAWS, traits
    for cell, old, new in values.changes():
        if cell.use == "drawn from":
            return f"draws random numbers from `{cell.path}`", traits
        if cell.use == "read" and _has_moved(old, new):
            return f"changes `{cell.path}` at each call", traits
    return None, traits


def _has_moved(old: Any, new: Any) -> bool:
    """Whether some number differs. A constant that is computed again is another object, but no state."""
    (olds, structure), (news, new_structure) = nests.flatten(old), nests.flatten(new)
    for a, b in zip(olds, news, strict=False):
        with contextlib.suppress(Exception):  # A traced tensor has no values.
            is_number = isinstance(b, PLAIN) or hasattr(b, "shape")
            if is_number and not np.array_equal(np.asarray(a), np.asarray(b)):
                return True
    return structure != new_structure


def _may_draw(code: CodeType, module: str) -> bool:
    """The generators are written in C, so only their callers' code shows a draw."""
    if module == "random" or module.startswith("scipy.stats"):
        return True
    is_suspect = module.partition(".")[0] not in _NEVER_DRAW
    return is_suspect and not _DRAWING_NAMES.isdisjoint(code.co_names)


def _cannot_undo(path: str) -> Unfit:
    return Unfit(
        f"uses up or edits `{path}` at each call, which can't be undone after the extra calls that find "
        "its shapes. Pass that value in as an input, or count in a number."
    )
