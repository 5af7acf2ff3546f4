"""Keeps the graph that an open derivative still has to walk.

MLX drops the graph behind an array once it has computed it, unless the array is marked as part of a
running transform. But each derivative takes the marks off all that it visits, even inside another. So a
look at a value after an inner `mx.grad` makes the outer gradient zero, without a word. Nothing is
dropped while a custom backward is running, so that is where such code runs.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import keras
import mlx.core as mx
from multigrad.extend import mode, noting, own_values_of

from multigrad_mlx.hooks import EVALUATIONS
from multigrad_mlx.rules import Arrays, custom
from multigrad_mlx.traces import has_values, in_transform, open_traces

Result = TypeVar("Result")
# Those that derivatives have read, by thread and `id`. An array is computed by the thread that made it.
_variables = weakref.WeakValueDictionary[tuple[int, int], keras.Variable]()


def _is_retaining() -> bool:
    return "is_retaining" in mode().notes


def retaining(function: Callable[[], Result]) -> Result:
    """Calls the function so that it drops no graph."""
    if _is_retaining():
        return function()
    results, traces = [], open_traces()

    def backward(_: mx.array, cotangent: mx.array, __: mx.array) -> mx.array:
        with noting(is_retaining=True, traces=traces):
            results.append(function())
        return cotangent

    one = mx.array(1.0)
    mx.vjp(custom(lambda x: x, backward), [one], [one])
    return results.pop()


def differentiating(derive: Callable[[], list[Arrays]], primals: Arrays) -> list[Arrays]:
    """Calls `derive`, which takes a derivative. Neither it nor one around it then loses its graph."""
    if _is_retaining():
        return derive()
    if not in_transform():
        # A weight that was first computed while retaining would keep all its predecessors.
        here = threading.get_ident()
        own = (each for (thread, _), each in list(_variables.items()) if thread == here)
        mx.async_eval(primals, own_values_of(own))
        return retaining(derive)
    _guard_evaluations()  # The trainer's or the user's code goes on after ours, and doesn't retain.
    results = retaining(derive)
    has_values(
        *itertools.chain(*results)
    )  # No hook sees `np.asarray`, which then has nothing to compute.
    return results


def note_reads(variables: Iterable[keras.Variable]) -> None:
    _variables.update(((threading.get_ident(), id(each)), each) for each in variables)


@functools.cache
def _guard_evaluations() -> None:
    EVALUATIONS.always(_evaluate)


def _evaluate(evaluate: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    call = functools.partial(evaluate, *args, **kwargs)
    return retaining(call) if not _is_retaining() and in_transform() else call()
