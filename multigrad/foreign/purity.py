"""Refuses foreign code that would compute another function when its gradient runs it again."""

import random
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np
from multigrad.base.interception import Interception
from multigrad.engine.guests import Unfit, closure_refusal
from multigrad.engine.host_calls import on_made_up_values
from multigrad.foreign.snapshots import Snapshot, differences
from multigrad.variables.scope import VariableScope

Result = TypeVar("Result")
# Calls are watched, and not the shared generators' state, which a data loader's thread may be moving.
_DRAWS = Interception(
    *(
        (module, name)
        for module, names in ((random, random.__all__), (np.random, dir(np.random.RandomState)))
        for name in names
        if name[0].islower() and hasattr(module, name) and not name.endswith(("state", "seed"))
    ),
    # Seeds a new generator that was given no seed.
    (np.random.bit_generator, "randbits", secrets.randbits),
)
_WHY = "but it must be pure, as its gradient runs it again."


def run_if_pure(
    run: Callable[[], Result], take_snapshot: Callable[[], Snapshot]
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
    run: Callable[[], Result], take_snapshot: Callable[[], Snapshot]
) -> tuple[Result, bool, list[str]]:
    """The result, whether the run drew from a shared generator, and the paths that it changed."""
    draws = False

    def note_draw(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal draws
        draws = True
        return proceed(*args, **kwargs)

    before = take_snapshot()
    with VariableScope((), _refuse_variable), on_made_up_values(), _DRAWS.by(note_draw):
        result = run()
    return result, draws, differences(before, take_snapshot())


def _refuse_variable(variable: keras.Variable, _: bool) -> None:
    raise closure_refusal(f"the variable {variable.path!r}")
