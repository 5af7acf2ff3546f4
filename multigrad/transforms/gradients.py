"""Gradients and pullbacks of a function, by some of its arguments or by weights."""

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
from multigrad.engine.tensors import cast, dtype_of, is_differentiable, is_float
from multigrad.transforms.arguments import (
    Argnums,
    cotangents_for,
    differentiated_part,
    positions_of,
    require_floats,
    require_function,
    require_one_of,
    uncompiled,
    without_aux,
)
from multigrad.transforms.reverse import Linearized, OnlyPull, for_gradients, linearize
from multigrad.transforms.weights import linearize_by
from multigrad.variables.body_reach import reaching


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

    def real_output(value: Any) -> Any:
        output = differentiated_part(value, has_aux)
        require_floats(output, "output", "`grad` needs a real output, such as `ops.abs(y) ** 2`")
        return output

    def seed(value: Any) -> Any:
        return without_aux(lambda whole: whole, has_aux)(_ones_like(real_output(value)))

    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        found = linearized(f, argnums, wrt, args, kwargs, None if shard_of_step() else seed)
        value, output = found.value, real_output(found.value)
        pull_output = for_gradients(without_aux(found.pull, has_aux))
        if wrt is not None and (shard := shard_for(output)) is not None:
            output, pull_output = over_replicas(output, pull_output, shard)
            value = (output, value[1]) if has_aux else output
        gradient = pull_output(_ones_like(output))
        found.finish()
        found.require_places()
        return value, found.for_optimizer(gradient)

    return value_and_gradient


def _ones_like(output: Any) -> Any:
    return nests.map_leaves(BACKEND_OPS.numpy.ones_like, output)


def grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False, wrt: Any = None
) -> Callable[..., Any]:
    """Returns a function that gives the gradient of the sum of `f`'s output.

    The gradient keeps no graph alive, but stays differentiable inside a layer, a training step or
    another transform. On torch, a gradient that depends on weights is a subclass of `torch.Tensor`, so
    that torch's own `backward` can refuse it. `ops.stop_gradient` gives a plain tensor.

    Outside compiled code, `f` may call `predict`, `evaluate` or `fit` of a model that it isn't
    differentiated by, such as a teacher. On TensorFlow, `keras.remat` in `f` runs as a plain call and
    saves no memory, so use `checkpoint`.

    Args:
        f: Any function of tensors, such as an op, a layer or a model.
        argnums: The position of the argument to differentiate by, or a tuple of positions, which gives
            a tuple of gradients.
        has_aux: If true, `f` returns `(output, aux)` and the result is `(gradient, aux)`.
        wrt: What to differentiate by in place of `argnums`: a variable that `f` reads, a layer (meaning
            the list of its trainable weights), a place from `output_of` or `input_of`, or a nest of
            these. The gradient has the same structure. Weights are followed into a `tf.function`, a
            `TFSMLayer`, a `torch.compile` or a `jax.jit`, which is then compiled again for each eager
            call.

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


@uncompiled
def vjp(
    f: Callable[..., Any], *args: Any, wrt: Any = None, has_aux: bool = False
) -> tuple[Any, ...]:
    """Returns `f(*args)` and `pull`, which maps a cotangent to one gradient per argument.

    The cotangent is shaped like the output, with `None` for zeros. Integer and boolean arguments
    get `None`. `pull` can be called many times, and differentiated.

    Args:
        wrt: As for `grad`. `pull` then returns one gradient, which is shaped like `wrt`. On torch,
            outside `jit`, a weight that `wrt` leaves out may not change before a `pull`.
        has_aux: If true, `f` returns `(output, aux)` and the result is `(output, pull, aux)`.

    Examples:
        >>> y, pull = mg.vjp(ops.square, 3.0)
        >>> float(y), float(pull(0.5)[0])
        (9.0, 3.0)
    """
    require_function(f)
    with reaching(f):  # An engine may rerun `f` in `pull`, after its closure has changed.
        if wrt is None:
            found = Linearized(*linearize(f, args), args)
        else:
            found = linearize_by(lambda: f(*args), wrt, outlives_updates=True)
    output, pull = (
        differentiated_part(found.value, has_aux),
        for_gradients(without_aux(found.pull, has_aux)),
    )
    if wrt is not None and (shard := shard_for(output)) is not None:
        output, pull = over_replicas(output, pull, shard)
    found.finish()
    seeds = sum(is_differentiable(dtype_of(y)) for y in nests.flatten(output)[0])

    @uncompiled
    def pull_back(cotangent: Any) -> Any:
        gradient = pull(cotangent)
        # Only a pull of the whole output must reach every place. A part may well ignore one.
        if len(nests.flatten(cotangent)[0]) >= seeds:
            found.require_places()
        return found.for_optimizer(gradient)

    return (output, pull_back, found.value[1]) if has_aux else (output, pull_back)


def linearized(
    f: Callable[..., Any],
    argnums: Argnums,
    wrt: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    only_pull: OnlyPull = None,
) -> Linearized:
    """Linearizes `f` at these arguments, by `wrt` if that is given, and else by `argnums`."""
    if wrt is not None:
        return linearize_by(lambda: f(*args, **kwargs), wrt, only_pull=only_pull)
    positions = positions_of(argnums, len(args))

    def of_chosen(*chosen: Any) -> Any:
        for position, value in zip(positions, chosen, strict=True):
            require_floats(value, f"argument {position}")
        return f(*nests.replaced(args, positions, chosen), **kwargs)

    point = tuple(args[position] for position in positions)
    value, pull = linearize(of_chosen, point, only_pull=only_pull)
    if isinstance(argnums, int):
        return Linearized(value, lambda cotangent: pull(cotangent)[0], point[0])
    return Linearized(value, pull, point)


def shard_for(losses: Any) -> Shard | None:
    """Notes these losses for the running step, and returns this replica's share of the batch, if any."""
    if (noted := mode().losses) is not None:
        noted += nests.flatten(losses)[0]
    return shard_of_step()


def over_replicas(
    output: Any, pull: Callable[[Any], Any], shard: Shard
) -> tuple[Any, Callable[[Any], Any]]:
    """The losses and their pullback on the whole batch, given this replica's means over its own rows."""
    losses, structure = nests.flatten(output)
    if any(len(loss.shape) or not is_float(dtype_of(loss)) for loss in losses):
        raise RefusedValue.of(
            "replicas",
            f"On several replicas, `wrt=` needs a loss that is a mean over rows, and the function "
            f"returned {nests.outline_of(output)}. Return scalars, and all else as `aux`.",
        )

    def share_of(x: Tensor) -> Tensor:
        return x * (cast(shard.rows, dtype_of(x)) / cast(shard.total, dtype_of(x)))

    def summed(nest: Any) -> Any:
        parts, form = nests.flatten(nest)
        # A replica with no rows has the mean NaN.
        parts = [ops.where(ops.greater(shard.rows, 0), x, ops.zeros_like(x)) for x in parts]
        return nests.unflatten(form, plugin().replicas.sum(parts))

    def pull_whole(cotangent: Any) -> Any:
        given = nests.unflatten(structure, cotangents_for(cotangent, losses, structure))
        return summed(pull(nests.map_leaves(share_of, given)))

    return summed(nests.map_leaves(share_of, output)), pull_whole
