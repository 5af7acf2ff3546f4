"""`wrt=`: derivatives by variables that a function reaches by closure."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import (
    all_layers,
    current_scope,
    in_layer_call,
    in_stateless_scope,
)
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import is_float, refuse_complex_weight
from multigrad.transforms.reverse import linearize
from multigrad.variables.lifting import VaryingScope, standing_in
from multigrad.variables.models import is_built
from multigrad.variables.scope import current_value
from multigrad.variables.watch import being_trained

_USER = "`wrt=`"


def variables_in(wrt: Any) -> tuple[list[keras.Variable], nests.Structure]:
    """The leaves and structure of `wrt`, with each layer standing for its trainable weights."""

    def expand(leaf: Any) -> Any:
        if not isinstance(leaf, keras.Layer):
            return leaf
        for layer in all_layers(leaf):
            if not layer.built and not leaf.trainable_weights:
                raise ValueError(
                    f"`wrt` holds no variable of {leaf.name!r}, as {layer.name!r} is not built. Build "
                    "it first, with a `keras.Input` or by calling it."
                )
        return list(leaf.trainable_weights)

    variables, structure = nests.flatten(nests.map_leaves(expand, wrt))
    if not variables:
        raise ValueError(f"`wrt` holds no variable: it is {wrt!r:.60}. Is the layer frozen?")
    for variable, path in zip(variables, nests.paths(structure, "wrt"), strict=True):
        if not isinstance(variable, keras.Variable):
            raise TypeError(
                f"`wrt` takes Keras variables and layers, but {path} is {nests.outline_of(variable):.60}. "
                "For a derivative by a tensor, make it an argument and use `argnums`."
            )
        refuse_complex_weight(variable)
        if not is_float(variable.dtype):
            raise TypeError(
                f"A derivative needs floats, but {path}, the variable {variable.path!r}, is "
                f"{variable.dtype}."
            )
    return variables, structure


def vjp_by_weights(
    f: Callable[[], Any], wrt: Any
) -> tuple[Any, Callable[[Any], Any], Any, Callable[[], None]]:
    """Returns `f()`, a pullback, the nest of variables that it leads to, and `finish`.

    Call `finish` after the last pull.
    """
    leaves, structure = variables_in(wrt)
    variables = list({id(variable): variable for variable in leaves}.values())
    layers = [leaf for leaf in nests.flatten(wrt)[0] if isinstance(leaf, keras.Layer)]
    had_unbuilt_layers = not all(map(is_built, layers))
    rewritten: list[keras.Variable] = []

    def of_values(values: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        pairs = zip(variables, values, strict=True)
        with (
            standing_in(_USER, pairs, VaryingScope, are_own=are_own) as scope,
            being_trained(set(map(id, variables))),
        ):
            result = f()
        if scope.losses and in_layer_call():
            raise NotImplementedError(
                "Inside a layer, a loss can't be added from a function that is differentiated with "
                "`wrt=`, by `add_loss` or an activity regularizer. Return it, and add it outside."
            )
        if had_unbuilt_layers and len(variables_in(wrt)[0]) != len(leaves):
            raise ValueError(
                "The function built a layer of `wrt`, whose weights would get no gradient. Build it "
                "first, with a `keras.Input` or by calling it."
            )
        rewritten[:] = [variable for variable, _ in scope.writes.values()]
        return result, [value for _, value in scope.writes.values()]

    are_own = not in_stateless_scope()
    (result, new_values), pull = linearize(of_values, [list(map(current_value, variables))])

    def pull_to_weights(cotangent: Any) -> Any:
        by_id = dict(zip(map(id, variables), pull((cotangent, None))[0], strict=True))
        return nests.unflatten(structure, [by_id[id(variable)] for variable in leaves])

    def finish() -> None:
        for variable, value in zip(rewritten, new_values, strict=True):
            if (scope := current_scope()) is None:
                variable.assign(ops.stop_gradient(value))
            else:  # Not by `assign`, which an enclosing `wrt=` would take for the user's own.
                scope.add_update((variable, value))

    return result, pull_to_weights, nests.unflatten(structure, leaves), finish
