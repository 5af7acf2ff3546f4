"""Refuses foreign code that would compute another function when its gradient runs it again."""

import pickle
import random
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn, TypeVar

import keras
import numpy as np
from multigrad.base.keras_internals import noting_code
from multigrad.engine.guests import Unfit
from multigrad.foreign.snapshots import PythonValues, differences
from multigrad.startup import ENGINES
from multigrad.variables.scope import Scope

Result = TypeVar("Result")
_DRAWING_NAMES = {
    name
    for name in (*random.__all__, *dir(np.random.RandomState))
    if name[0].islower() and not name.endswith(("state", "seed"))
} - {"beta", "f", "gamma", "power"}  # Pure code has these too. A draw also names `random`.
_NOT_THE_USER_S = (
    "keras",
    "multigrad",
    "numpy",
    *ENGINES,
    *(f"multigrad_{x}" for x in ENGINES),
    *sys.stdlib_module_names,
)
_WHY = "but it must be pure, as its gradient runs it again."


def run_if_pure(
    run: Callable[[], Result], take_snapshot: Callable[[], PythonValues]
) -> tuple[Result, list[str]]:
    """Returns the result, and the paths of the caches that the code filled.

    A first run may fill a cache or import a package, so only an effect that repeats is refused.
    """
    result, draws, filled = _run(run, take_snapshot)
    if draws or filled:
        result, draws, changed = _run(run, take_snapshot)
        if draws:
            raise Unfit(
                f"draws random numbers from Python or NumPy, {_WHY} Pass them in as an input."
            )
        if changed:
            raise Unfit(
                f"changes `{' '.join(changed[0].split())}` each time that it runs, {_WHY} Pass random "
                "numbers and counters in as inputs. In a torch module, keep state in a buffer."
            )
    return result, filled


def _run(
    run: Callable[[], Result], take_snapshot: Callable[[], PythonValues]
) -> tuple[Result, bool, list[str]]:
    """The result, whether the run drew from a shared generator, and the paths that it changed."""
    before, generators = take_snapshot(), _shared_generators()
    scope = Scope(on_read=_refuse_variable, on_write=_refuse_variable)
    result, modules_by_code = noting_code(scope.run, run)
    # This seeds a new generator that was given no seed.
    draws = random.SystemRandom.getrandbits.__code__ in modules_by_code
    if _shared_generators() != generators:  # A data loader's thread may have moved them.
        draws |= any(_may_draw(*pair) for pair in modules_by_code.items())
    return result, draws, differences(before, take_snapshot())


def _shared_generators() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _may_draw(code: CodeType, module: str) -> bool:
    """The generators are written in C, so only their callers' code shows a draw."""
    if module == "random" or module.startswith("scipy.stats"):
        return True
    is_the_user_s = module.partition(".")[0] not in _NOT_THE_USER_S
    return is_the_user_s and not _DRAWING_NAMES.isdisjoint(code.co_names)


def _refuse_variable(variable: keras.Variable, _: object) -> NoReturn:
    raise Unfit.closure(f"the variable {variable.path!r}")
