"""Keeps JAX's cached traces from serving the old value of a variable.

JAX traces a function once, for `jit`, a loop or a branch, and keeps the values that it closed over. So
code that runs with other values in some variables has a cache of traces to itself, and gets a new one
when a variable that a trace has read is about to change.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import keras
from multigrad.extend import BRANCHES, SWITCHES, Scope, Tensor, given_value, mode, noting

from multigrad_jax.versions import running_traces


class _Cache:
    """Stands for the traces that JAX has made under one key.

    Attributes:
        reads: By the `id` of each variable that those traces have read, references to things that live
            for as long as JAX keeps such a trace. `None` stands for one that it may keep for ever.
        inner: The cache of the scopes that open inside this one's.
        renew: Replaces this cache. It is set when that is due, but an inner scope is still open.
    """

    def __init__(self) -> None:
        self.reads: dict[int, list[weakref.ref[Any] | None]] = {}
        self.inner: _Cache | None = None
        self.renew: Callable[[], None] | None = None

    def holds(self, key: int) -> bool:
        """Whether JAX may still have a trace with a value of that variable.

        Most loops have a new body in each call, and JAX drops its trace with it. A new cache would then
        be a waste, as it makes eager code compile each operation again.
        """
        return any(source is None or source() is not None for source in self.reads.get(key, ()))

    def note(self, key: int, source: object) -> None:
        if None not in (earlier := self.reads.get(key, [])):
            alive = [each for each in earlier if each and each() is not None]
            self.reads[key] = [*alive, None if source is None else weakref.ref(source)]


_CACHE = jax.make_user_context(_Cache())  # It is part of the key of each cached trace.
_HOOKED_BY = jax.make_user_context(())


def traces_for(key: Hashable) -> contextlib.AbstractContextManager[Any]:
    outer = _HOOKED_BY.value
    return contextlib.nullcontext() if outer[-1:] == (key,) else _HOOKED_BY((*outer, key))


def run_uncached(function: Callable[[], Any], variables: Sequence[keras.Variable]) -> Any:
    outer, depth = _CACHE.value, len(list(_staging_traces()))
    cache = outer.inner
    if cache is None or any(map(cache.holds, cache.reads)):
        outer.inner = cache = _Cache()

    def on_read(variable: keras.Variable, value: Tensor) -> Tensor:
        traces, single_use = list(_staging_traces()), mode().notes.get("single_use", ())
        if all(trace in single_use for trace in traces[: max(len(traces) - depth, 0)]):
            return value
        source = getattr(given_value(variable), "_trace", None)
        is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
        if is_concrete and all(x.frame.debug_info.traced_for != "jit" for x in traces):
            with (
                jax.ensure_compile_time_eval()
            ):  # Only the trace gets this copy, and keeps it alive.
                source = jax.numpy.copy(value)
            weakref.finalize(source, id, value)  # The value may be an outer scope's copy.
            value = source
        cache.note(id(variable), source)
        return value

    def renew() -> None:
        nonlocal cache
        cache.renew = None
        outer.inner = cache = _Cache()
        blocks.enter_context(_CACHE(cache))

    def on_write(variable: keras.Variable, _: Tensor) -> None:
        if cache.holds(id(variable)):
            cache.renew = renew
            if _CACHE.value is cache:
                renew()

    try:
        with contextlib.ExitStack() as blocks:
            blocks.enter_context(_CACHE(cache))
            return Scope(writes="pass", on_read=on_read, on_write=on_write).run(function)
    finally:
        if outer.renew:
            outer.renew()


def traced_once(body: Callable[..., Any]) -> Callable[..., Any]:
    """A new function for one loop, branch or checkpoint. No later call finds its trace, whatever it read."""
    depth = len(list(_staging_traces()))

    def run(*args: Any) -> Any:
        own = list(_staging_traces())[::-1][depth:]
        try:
            with noting(single_use=(*mode().notes.get("single_use", ()), *own)):
                return body(*args)
        except BaseException:
            for (
                trace
            ) in own:  # JAX would keep an abandoned trace, and all that it has read, for ever.
                trace.invalidate()
            raise

    return run


@functools.cache
def trace_branches_once() -> None:
    """Applies `traced_once` to the branches of `ops.cond` and `ops.switch` in compiled code."""

    def each(branches: Sequence[Callable[..., Any]]) -> Sequence[Callable[..., Any]]:
        return list(map(traced_once, branches)) if BRANCHES.name in mode().handlers else branches

    BRANCHES.always(lambda cond, pred, true_fn, false_fn: cond(pred, *each([true_fn, false_fn])))
    SWITCHES.always(
        lambda switch, index, branches, *operands: switch(index, each(branches), *operands)
    )


def is_frozen(variable: keras.Variable) -> bool:
    """Whether a `jax.jit` that is not multigrad's would keep the variable's present value for ever."""
    value = given_value(variable)
    if value is None or isinstance(value, jax.core.Tracer) or mode().notes.get("in_own_jit"):
        return False
    return any(trace.frame.debug_info.traced_for == "jit" for trace in _staging_traces())


def _staging_traces() -> Iterator[Any]:
    """The running traces that record a program, from the innermost outwards."""
    return (trace for trace in running_traces() if hasattr(trace, "frame"))
