"""Holds JAX's own custom gradients, such as `keras.ops.custom_gradient`, to the rules of an op."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from multigrad.extend import Tensor, mode, noting, require_transpose

from multigrad_jax.hooks import CUSTOM_GRADIENTS
from multigrad_jax.programs import record

_IS_CHECKED = jax.make_user_context(False)  # It is part of the key of each cached trace.


def checking_transposes() -> contextlib.AbstractContextManager[None]:
    """A block around a function. If forward mode goes through it, a custom gradient must be linear."""
    return _checking() if mode().forward_mode_errors else contextlib.nullcontext()


@contextlib.contextmanager
def _checking() -> Iterator[None]:
    with _IS_CHECKED(True), CUSTOM_GRADIENTS.by(_call_checked):
        yield


@contextlib.contextmanager
def keeping_rows_apart() -> Iterator[str]:
    """A block around `jax.vmap`, whose axis must get the name that it gives.

    JAX would run a custom gradient of shared values once, on the sum of the rows' cotangents. So its
    arguments are made to depend on the row. A named axis does that in a cached trace too.
    """
    depth = mode().notes.get("maps", 0) + 1
    axis = f"multigrad_rows_{depth}"
    with noting(maps=depth), CUSTOM_GRADIENTS.by(functools.partial(_call_for_each_row, axis)):
        yield axis


def _is_ours(function: Any) -> bool:
    return str(getattr(function.fun, "__module__", "")).startswith("multigrad_jax.")


def _is_inexact(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.numpy.inexact)


def _call_checked(proceed: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_ours(function) or function.bwd is None or hasattr(function, "multigrad_is_checked"):
        return proceed(function, *args, **kwargs)

    def backward(*arguments: Any) -> Any:
        gradients = function.bwd(*arguments)
        if mode().pull.is_transposing:
            _check(function, arguments[:-1], arguments[-1])
        return gradients

    twin = object.__new__(type(function))
    vars(twin).update(vars(function), bwd=backward, multigrad_is_checked=True)
    return proceed(twin, *args, **kwargs)


def _check(function: Any, kept: Sequence[Any], cotangent: Any) -> None:
    leaves, structure = jax.tree.flatten(cotangent)

    def pull(inputs: Sequence[Tensor], _: Sequence[Tensor]) -> list[Tensor]:
        given = iter(inputs)
        dy = jax.tree.unflatten(structure, [next(given) if _is_inexact(x) else x for x in leaves])
        return list(filter(_is_inexact, jax.tree.leaves(function.bwd(*kept, dy))))

    # `jax.custom_gradient` keeps the user's function only in a closure.
    cells = [cell.cell_contents for cell in getattr(function.fun, "__closure__", None) or ()]
    is_wrapped = str(getattr(function.fun, "__module__", "")).startswith("jax.") and cells
    name = getattr(cells[0] if is_wrapped else function, "__name__", function)
    inputs = list(filter(_is_inexact, leaves))

    def program() -> Any:
        try:
            return record(pull, inputs, [])
        except TypeError:  # It may branch on the values that it kept.
            with jax.ensure_compile_time_eval():
                return record(pull, inputs, [])

    require_transpose(name, program)


def _call_for_each_row(
    axis: str, proceed: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if _is_ours(function) or mode().row_marker is None:  # It is in an op, which has its own rule.
        return proceed(function, *args, **kwargs)
    marker = jax.lax.axis_index(axis) >= 0

    def tied(nest: Any) -> Any:
        return jax.tree.map(lambda x: jax.numpy.where(marker, x, x) if _is_inexact(x) else x, nest)

    fixed = function.nondiff_argnums
    args = tuple(x if index in fixed else tied(x) for index, x in enumerate(args))
    return proceed(function, *args, **tied(kwargs))
