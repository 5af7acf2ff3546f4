"""Lets the branches of `keras.ops.cond` assign variables, whose new values become further results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
from jax.extend.core import jaxpr_as_fun
from multigrad.extend import Scope, Tensor, Unsupported, current_value


def cond_with_writes(
    state: Sequence[keras.Variable],
    cond: Callable[..., Any],
    pred: Tensor,
    true_fn: Callable[[], Any],
    false_fn: Callable[[], Any],
) -> Any:
    """`state` are the variables that stateful layers and draws may advance."""
    written: dict[int, keras.Variable] = {}

    def traced(function: Callable[[], Any]) -> Callable[[], Any]:
        def pure() -> tuple[Any, dict[int, Tensor]]:
            # State and seeds can be advanced only in the trace that their values belong to.
            scope = Scope([(each, jax.numpy.copy(current_value(each))) for each in state])
            result = scope.run(function)
            if scope.losses:
                raise Unsupported.of("step", "On JAX, a loss can't be added inside `ops.cond`.")
            written.update({key: variable for key, (variable, _) in scope.written.items()})
            return result, {key: value for key, (_, value) in scope.written.items()}

        program, shapes = jax.make_jaxpr(pure, return_shape=True)()

        def branch() -> tuple[Any, list[Tensor]]:
            result, new = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(program)())
            return result, [new[k] if k in new else current_value(v) for k, v in written.items()]

        return branch

    result, values = cond(pred, traced(true_fn), traced(false_fn))
    for variable, value in zip(written.values(), values, strict=True):
        variable.assign(value)
    return result
