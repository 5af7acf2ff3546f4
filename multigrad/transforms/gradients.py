"""Gradients of a function, by some of its arguments or by weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import Shard, shard_of_step
from multigrad.engine.tensors import cast, dtype_of
from multigrad.transforms.arguments import (
    Argnums,
    output_of,
    positions_of,
    require_floats,
    require_function,
    require_one_of,
    uncompiled,
)
from multigrad.transforms.reverse import for_gradients, linearize
from multigrad.transforms.weights import vjp_by_weights


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False, wrt: Any = None
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns `(f(...), gradient)`."""
    require_function(f)
    require_one_of(argnums, wrt)

    @uncompiled
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        with linearized(f, argnums, wrt, args, kwargs) as (value, pull, _):
            output = output_of(value, has_aux)
            require_floats(
                output, "output", "`grad` needs a real output, such as `ops.abs(y) ** 2`"
            )

            @for_gradients
            def pull_output(cotangent: Any) -> Any:
                return pull((cotangent, None) if has_aux else cotangent)

            if wrt is None or (shard := shard_of_step()) is None:
                return value, pull_output(nests.map_leaves(ops.ones_like, output))
            output, gradient = _over_replicas(output, pull_output, shard)
            return ((output, value[1]) if has_aux else output), gradient

    return value_and_gradient


def grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False, wrt: Any = None
) -> Callable[..., Any]:
    """Returns the function that gives the gradient of the sum of `f`'s output.

    Args:
        f: Any function of tensors, such as an op, a layer or a model.
        argnums: The position of the argument to differentiate by, or a tuple of positions, which
            gives a tuple of gradients.
        has_aux: If true, `f` returns `(output, aux)` and the result is `(gradient, aux)`.
        wrt: In place of `argnums`: a variable that `f` reads, a nest of them, or a layer, which
            means the list of its trainable weights. The gradient is shaped like it.

    Examples:
        >>> float(mg.grad(mg.grad(lambda x: x**3))(1.5))
        9.0
        >>> w = keras.Variable(3.0)
        >>> float(mg.grad(lambda: w * w, wrt=w)())
        6.0
    """
    both = value_and_grad(f, argnums, has_aux=has_aux, wrt=wrt)

    @uncompiled
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


@contextlib.contextmanager
def linearized(
    f: Callable[..., Any], argnums: Argnums, wrt: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[Any, Callable[[Any], Any], Any]]:
    """Gives `f`'s result, its pullback, and what that differentiates by: `wrt`, or else `argnums`."""
    if wrt is None:
        yield _vjp_by_argnums(f, argnums, args, kwargs)
        return
    result, pull, point, finish = vjp_by_weights(lambda: f(*args, **kwargs), wrt)
    yield result, pull, point
    finish()


def _vjp_by_argnums(
    f: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Callable[[Any], Any], Any]:
    """`vjp` by the arguments in `argnums`. The others reach `f` untouched."""
    positions = positions_of(argnums, len(args))

    def of_chosen(*chosen: Any) -> Any:
        for position, value in zip(positions, chosen, strict=True):
            require_floats(value, f"argument {position}")
        return f(*nests.replaced(args, positions, chosen), **kwargs)

    point = tuple(args[position] for position in positions)
    value, pull = linearize(of_chosen, point)
    if isinstance(argnums, int):
        return value, lambda cotangent: pull(cotangent)[0], point[0]
    return value, pull, point


def _over_replicas(loss: Any, pull: Callable[[Any], Any], shard: Shard) -> tuple[Tensor, Any]:
    """The loss and its gradient on the whole batch, given this replica's mean over its own rows."""
    if not ops.is_tensor(loss) or len(loss.shape):
        raise ValueError(
            f"On several replicas, `wrt=` needs a loss that is a mean over rows, and the function "
            f"returned {nests.outline_of(loss)}. Return one scalar."
        )
    share = cast(shard.rows, dtype_of(loss)) / cast(shard.total, dtype_of(loss))
    gradients, structure = nests.flatten(pull(share))
    # A replica with no rows has the mean NaN.
    parts = [ops.where(share > 0, x, ops.zeros_like(x)) for x in (share * loss, *gradients)]
    loss, *gradients = plugin().replicas.sum(parts)
    return loss, nests.unflatten(structure, gradients)
