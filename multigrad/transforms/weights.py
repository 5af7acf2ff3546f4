"""`wrt=`: derivatives by variables that a function reaches by closure, and by places in its layers."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.keras_internals import all_layers
from multigrad.engine.host_calls import waiting_as
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Caller, Tensor, Tensors
from multigrad.engine.shards import shard_of_step
from multigrad.engine.tensors import dtype_of, is_differentiable, is_float, refuse_complex_weight
from multigrad.transforms.places import Place
from multigrad.transforms.reverse import Linearized, OnlyPull, linearize
from multigrad.transforms.taps import Taps, tap
from multigrad.transforms.threads import OtherThreads
from multigrad.variables.functional import functional
from multigrad.variables.models import is_built
from multigrad.variables.scope import Scope, current_value


def has_places(wrt: Any) -> bool:
    return any(isinstance(leaf, Place) for leaf in nests.flatten(wrt)[0])


def leaves_of(wrt: Any) -> tuple[list[Any], nests.Structure]:
    """The leaves and structure of `wrt`, with each layer standing for its trainable weights."""

    def expand(leaf: Any) -> Any:
        if not isinstance(leaf, keras.Layer):
            return leaf
        weights = list(leaf.trainable_weights)
        for layer in () if weights else all_layers(leaf):
            if not layer.built:
                raise ValueError(
                    f"`wrt` holds no variable of {leaf.name!r}, as {layer.name!r} is not built. Build "
                    "it first, with a `keras.Input` or by calling it."
                )
        return weights

    variables, structure = nests.flatten(nests.map_leaves(expand, wrt))
    if not variables:
        raise ValueError(
            f"`wrt` holds no variable: it is {wrt!r:.60}. Is the layer frozen? For a derivative by its "
            "activation, pass `multigrad.output_of(layer)`."
        )
    for index, variable in enumerate(variables):
        is_variable = isinstance(variable, keras.Variable)
        if is_float(variable.dtype) if is_variable else isinstance(variable, Place):
            continue
        path = nests.paths(structure, "wrt")[index]
        if not is_variable:
            raise TypeError(
                f"`wrt` takes Keras variables and layers, or places, but {path} is "
                f"{nests.outline_of(variable):.60}. For a derivative by a tensor, make it an argument "
                "and use `argnums`. For one by an activation, use `multigrad.output_of(layer)`."
            )
        refuse_complex_weight(variable)
        raise TypeError(
            f"A derivative needs floats, but {path}, the variable {variable.path!r}, is "
            f"{variable.dtype}. Make a counter with `trainable=False`."
        )
    return variables, structure


def linearize_by(
    f: Callable[[], Any], wrt: Any, outlives_updates: bool = False, only_pull: OnlyPull = None
) -> Linearized:
    """`f()`, with a pullback to the nest of variables and places that `wrt` stands for.

    `outlives_updates` says that it may be pulled after the variables have changed, perhaps in place.
    """
    leaves, structure = leaves_of(wrt)
    distinct = {id(leaf): leaf for leaf in leaves}.values()
    variables = [each for each in distinct if isinstance(each, keras.Variable)]
    taps = Taps([each for each in distinct if isinstance(each, Place)])
    if taps.places:
        refuse_replicas("derivative by a place")
    layers = [leaf for leaf in nests.flatten(wrt)[0] if isinstance(leaf, keras.Layer)]
    had_unbuilt_layers = not all(map(is_built, layers))
    _refuse_frozen(variables)
    # Only writes to the varied variables are held, as the backward still needs their values.
    pure = functional(taps.run, variables, writes="pass", differentiated_by="`wrt=`", are_own=True)
    scopes: list[Scope] = []
    unreached = {id(each) for each in variables if each.overwrite_with_gradient}

    def noting_reach(variable: keras.Variable, value: Tensor) -> Tensor:
        key = id(variable)
        return tap(value, lambda _: unreached.discard(key))

    def of_values(values: Tensors, anchor: Tensor | None) -> tuple[Any, ...]:
        values = [
            noting_reach(each, x) if each.overwrite_with_gradient else x
            for each, x in zip(variables, values, strict=True)
        ]
        caller, other_threads = Caller(trained=set(map(id, variables))), OtherThreads()
        (result, tapped), scope = other_threads.run(waiting_as, caller, pure, values, f, anchor)
        if had_unbuilt_layers and len(leaves_of(wrt)[0]) != len(leaves):
            raise RefusedValue.of(
                "closure",
                "The function built a layer of `wrt`, whose weights would get no gradient. Build it "
                "first, with a `keras.Input` or by calling it.",
            )
        other_threads.refuse_reads(variables, scope.reads)
        require_reads(variables, scope.reads)
        scopes[:] = scopes or [scope]  # An engine may run the function again.
        return result, tapped, scope.new_values(), scope.added_losses()

    point = list(map(current_value, variables))
    if outlives_updates:
        point = list(map(ops.copy, point))
    seed: OnlyPull = None
    if only_pull and not taps.places:  # The taps listen only once the function has returned.
        seed = lambda value: (only_pull(value[0]), None, None, None)  # noqa: E731
    (result, tapped, new_values, losses), pull = linearize(
        of_values, [point, taps.anchor()], only_pull=seed
    )

    def shaped_like_wrt(of_variables: Sequence[Any], of_places: Sequence[Any]) -> Any:
        keys = map(id, [*variables, *taps.places])
        by_id = dict(zip(keys, [*of_variables, *of_places], strict=True))
        return nests.unflatten(structure, [by_id[id(leaf)] for leaf in leaves])

    def pull_to_wrt(cotangent: Any) -> Any:
        (by_variables, _), by_places = taps.pull(pull, (cotangent, None, None, None), tapped)
        return shaped_like_wrt(by_variables, by_places)

    def keep_unused_state(gradient: Any) -> Any:
        """Gives each `overwrite_with_gradient` variable that no gradient reached its present value.

        An optimizer assigns such a variable its gradient, so zeros would erase it.
        """
        if not unreached:
            return gradient
        originals, (slopes, form) = nests.flatten(given)[0], nests.flatten(gradient)
        pairs = zip([x for x in originals if is_differentiable(dtype_of(x))], slopes, strict=True)
        return nests.unflatten(
            form, [plugin().read(x) if id(x) in unreached else dx for x, dx in pairs]
        )

    def finish() -> None:
        scope = scopes[0]
        scope.pass_on(new_values)
        scope.pass_on_losses(losses, are_counted=True)

    given = shaped_like_wrt(variables, taps.chosen(tapped))
    return Linearized(result, pull_to_wrt, given, finish, keep_unused_state, taps.require_reached)


def refuse_replicas(transform: str) -> None:
    if shard_of_step() is not None:
        raise Unsupported.of(
            "replicas",
            f"On several replicas, a step's {transform} would cover only one replica's "
            "rows. Use `grad` of a mean over rows by weights, or one device.",
        )


def _refuse_frozen(variables: Sequence[keras.Variable]) -> None:
    if where := plugin().repeats("read", variables):
        raise RefusedValue.of(
            "compile",
            f"`wrt=` is called inside {where}, which would keep the present values of the weights for "
            "all later calls. Compile with `multigrad.jit` instead, or make the values an argument, "
            "through `multigrad.lift`.",
        )


def require_reads(variables: Sequence[keras.Variable], reads: Container[int]) -> None:
    if variables and not any(id(each) in reads for each in variables):
        raise RefusedValue.of(
            "closure",
            f"The function reads none of the variables in `wrt`, such as {variables[0].path!r}, so "
            "every gradient would be zero. Call the model inside the function, and not before it.",
        )
