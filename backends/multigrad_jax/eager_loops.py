"""Compiles each of multigrad's loops once, when it runs outside `jax.jit`.

JAX finds a compiled loop by the identity of its body's trace. Each eager call makes a new trace, so it
would compile again and keep the result. Here a loop is found by what it computes. The Python code still
runs at each call, so a change to it is never missed.
"""

import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive
from jax.extend.source_info_util import current_name_stack

from multigrad_jax.hooks import EAGER_LOOPS
from multigrad_jax.waiting import finished

_MARK = "multigrad_loop"
_MOST_KEPT = 128
_compiled: dict[Hashable, Callable[..., Any]] = {}


class _HoldsPython(Exception):
    """A loop has a function in it, such as that of a host call, which is new at each trace."""


def reused_loops() -> AbstractContextManager[Any]:
    """A block that marks its loops. Their derivatives bear the mark too, whenever they run."""
    _install()
    return jax.named_scope(_MARK)


@functools.cache
def _install() -> None:
    for primitive, hook in EAGER_LOOPS.items():
        hook.always(functools.partial(_run, primitive))


def _run(primitive: Primitive, proceed: Callable[..., Any], /, *inputs: Any, **params: Any) -> Any:
    if _MARK not in str(current_name_stack()):
        return proceed(*inputs, **params)
    loop: Callable[..., Any] = jax.jit(functools.partial(primitive.bind, **params))
    with jax.disable_jit(False):
        try:
            key = primitive, _content(params)
        except _HoldsPython:
            key = None
        if key is None:
            # It is dropped after its one run. On a GPU, its Python code would fail only at a later read.
            return finished(lambda: loop(*inputs))
        if key not in _compiled and len(_compiled) >= _MOST_KEPT:
            _compiled.clear()
        return _compiled.setdefault(key, loop)(*inputs)


def _content(value: Any) -> Any:
    """Equal for two parameters of a primitive only if they compute the same."""
    if isinstance(value, ClosedJaxpr):
        return _steps(value.jaxpr), _content(value.consts)
    if isinstance(value, Jaxpr):
        return _steps(value)
    if isinstance(value, dict):
        return _content(sorted(value.items()))
    if type(value).__name__ == "PRNGImpl":  # A tuple of JAX's own functions.
        return value
    if isinstance(value, (list, tuple)):
        return tuple(map(_content, value))
    if isinstance(value, (float, complex, np.ndarray, np.generic)):  # 0.0 is not -0.0.
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    if isinstance(value, (FunctionType, functools.partial)):
        raise _HoldsPython
    try:
        hash(value)
    except TypeError:
        return id(value)  # The compiled loop keeps it alive.
    return type(value), value


def _steps(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _content(np.asarray(atom.val))
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def step(equation: Any) -> Hashable:
        params = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            params = params["call_jaxpr"]  # A loop that runs needs no rules, which are always new.
        return equation.primitive, _content(params), *map(name, equation.invars + equation.outvars)

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(step, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))
