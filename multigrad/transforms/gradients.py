"""Gradients of a function, by some of its arguments or by weights."""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import BACKEND_OPS
from multigrad.base.mode import mode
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
from multigrad.transforms.reverse import Linearized, for_gradients, linearize
from multigrad.transforms.weights import linearize_by_weights


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False, wrt: Any = None
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns `(f(...), gradient)`."""
    return uncompiled(_value_and_grad(f, argnums, has_aux, wrt))


def _value_and_grad(
    f: Callable[..., Any], argnums: Argnums, has_aux: bool, wrt: Any
) -> Callable[..., tuple[Any, Any]]:
    require_function(f)
    require_one_of(argnums, wrt)

    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, pull, _, finish, for_optimizer = linearized(f, argnums, wrt, args, kwargs)
        output = output_of(value, has_aux)
        require_floats(output, "output", "`grad` needs a real output, such as `ops.abs(y) ** 2`")

        @for_gradients
        def pull_output(cotangent: Any) -> Any:
            return pull((cotangent, None) if has_aux else cotangent)

        losses, shard = (None, None) if wrt is None else (mode().losses, shard_of_step())
        if losses is not None:
            losses += nests.flatten(output)[0]
        if shard is None:
            gradient = pull_output(nests.map_leaves(BACKEND_OPS.numpy.ones_like, output))
        else:
            output, gradient = _over_replicas(output, pull_output, shard)
            value = (output, value[1]) if has_aux else output
        finish()
        return value, for_optimizer(gradient)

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
    both = _value_and_grad(f, argnums, has_aux, wrt)

    @uncompiled
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def linearized(
    f: Callable[..., Any], argnums: Argnums, wrt: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Linearized:
    """`f` at these arguments, to be differentiated by `wrt`, or else by `argnums`."""
    if wrt is not None:
        return linearize_by_weights(lambda: f(*args, **kwargs), wrt)
    positions = positions_of(argnums, len(args))

    def of_chosen(*chosen: Any) -> Any:
        for position, value in zip(positions, chosen, strict=True):
            require_floats(value, f"argument {position}")
        return f(*nests.replaced(args, positions, chosen), **kwargs)

    point = tuple(args[position] for position in positions)
    value, pull = linearize(of_chosen, point)
    if isinstance(argnums, int):
        return Linearized(value, lambda cotangent: pull(cotangent)[0], point[0])
    return Linearized(value, pull, point)


def _over_replicas(loss: Any, pull: Callable[[Any], Any], shard: Shard) -> tuple[Tensor, Any]:
    """The loss and its gradient on the whole batch, given this replica's mean over its own rows."""
    if not ops.is_tensor(loss) or len(loss.shape):
        raise RefusedValue.of(
            "replicas",
            f"On several replicas, `wrt=` needs a loss that is a mean over rows, and the function "
            f"returned {nests.outline_of(loss)}. Return one scalar.",
        )
    share = cast(shard.rows, dtype_of(loss)) / cast(shard.total, dtype_of(loss))
    gradients, structure = nests.flatten(pull(share))
    # A replica with no rows has the mean NaN.
    parts = [ops.where(share > 0, x, ops.zeros_like(x)) for x in (share * loss, *gradients)]
    loss, *gradients = plugin().replicas.sum(parts)
    return loss, nests.unflatten(structure, gradients)
