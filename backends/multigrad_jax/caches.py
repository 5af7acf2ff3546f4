"""Keeps JAX's cached traces from serving the old value of a variable.

JAX traces a function once, for `jit`, a loop or a branch, and keeps the values that it closed over. So
code that runs with other values in some variables has a cache of traces to itself, and gets a new one
when a variable that a trace has read is about to change.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from multigrad.extend import Scope, Tensor, given_value, mode

from multigrad_jax.versions import find_top_trace


class _Cache:
    """Stands for the traces that JAX has made under one key.

    Attributes:
        reads: By `id`, each variable that those traces have read. If its value was a tracer, the entry
            refers to that tracer's trace, which lives for as long as JAX keeps what has read it.
        inner: The cache of the scopes that open inside this one's.
    """

    def __init__(self) -> None:
        self.reads: dict[int, weakref.ref[Any] | None] = {}
        self.inner: _Cache | None = None

    def holds(self, variable: keras.Variable) -> bool:
        """Whether JAX may still have a trace with a value of the variable.

        Most loops have a new body in each call, and JAX drops its trace with it. A new cache would then
        be a waste, as it makes eager code compile each operation again.
        """
        source = self.reads.get(id(variable), lambda: None)
        return source is None or source() is not None


_CACHE = jax.make_user_context(_Cache())  # It is part of the key of each cached trace.


def run_uncached(function: Callable[[], Any], variables: Sequence[keras.Variable]) -> Any:
    outer, depth = _CACHE.value, len(list(_staging_traces()))
    cache = outer.inner
    # With no variables, the caller is looking for reads, which any kept trace would hide.
    if cache is None or (any(map(cache.holds, variables)) if variables else cache.reads):
        outer.inner = cache = _Cache()

    def on_read(variable: keras.Variable, value: Tensor) -> Tensor:
        if len(list(_staging_traces())) > depth and not cache.holds(variable):
            source = getattr(given_value(variable), "_trace", None)
            cache.reads[id(variable)] = source and weakref.ref(source)
        return value

    def on_write(variable: keras.Variable, _: Tensor) -> None:
        nonlocal cache
        if cache.holds(variable) and _CACHE.value is cache:
            outer.inner = cache = _Cache()
            blocks.enter_context(_CACHE(cache))

    with contextlib.ExitStack() as blocks:
        blocks.enter_context(_CACHE(cache))
        return Scope(writes="pass", on_read=on_read, on_write=on_write).run(function)


def is_frozen(variable: keras.Variable) -> bool:
    """Whether a `jax.jit` that is not multigrad's would keep the variable's present value for ever."""
    value = given_value(variable)
    if value is None or isinstance(value, jax.core.Tracer) or mode().notes.get("in_own_jit"):
        return False
    return any(trace.frame.debug_info.traced_for == "jit" for trace in _staging_traces())


def _staging_traces() -> Iterator[Any]:
    """The running traces that record a program, from the innermost outwards. No public name shows them."""
    trace = find_top_trace(())
    while trace is not None:
        if hasattr(trace, "frame"):
            yield trace
        trace = getattr(trace, "parent_trace", None)
