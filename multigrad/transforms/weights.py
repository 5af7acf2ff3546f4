"""`wrt=`: derivatives by variables that a function reaches by closure."""

from collections.abc import Callable
from typing import Any

import keras
from multigrad.base import nests
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.keras_internals import all_layers, in_layer_call
from multigrad.engine.host_calls import waiting_as
from multigrad.engine.rule import Caller, Tensor, Tensors
from multigrad.engine.tensors import is_float, refuse_complex_weight
from multigrad.transforms.reverse import Linearized, linearize
from multigrad.variables.functional import functional
from multigrad.variables.models import is_built
from multigrad.variables.scope import Scope, current_value


def variables_in(wrt: Any) -> tuple[list[keras.Variable], nests.Structure]:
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
        raise ValueError(f"`wrt` holds no variable: it is {wrt!r:.60}. Is the layer frozen?")
    for index, variable in enumerate(variables):
        if isinstance(variable, keras.Variable) and is_float(variable.dtype):
            continue
        path = nests.paths(structure, "wrt")[index]
        if not isinstance(variable, keras.Variable):
            raise TypeError(
                f"`wrt` takes Keras variables and layers, but {path} is {nests.outline_of(variable):.60}. "
                "For a derivative by a tensor, make it an argument and use `argnums`."
            )
        refuse_complex_weight(variable)
        raise TypeError(
            f"A derivative needs floats, but {path}, the variable {variable.path!r}, is "
            f"{variable.dtype}."
        )
    return variables, structure


def linearize_by_weights(f: Callable[[], Any], wrt: Any) -> Linearized:
    """`f()`, with a pullback to the nest of variables that `wrt` stands for."""
    leaves, structure = variables_in(wrt)
    variables = list({id(variable): variable for variable in leaves}.values())
    layers = [leaf for leaf in nests.flatten(wrt)[0] if isinstance(leaf, keras.Layer)]
    had_unbuilt_layers = not all(map(is_built, layers))
    # Only writes to the varied variables are held, as the backward still needs their values.
    pure = functional(f, variables, writes="pass", differentiated_by="`wrt=`")
    scopes: list[Scope] = []

    def of_values(values: Tensors) -> tuple[Any, list[Tensor]]:
        result, scope = waiting_as(Caller(trained=set(map(id, variables))), pure, values)
        if scope.losses and in_layer_call():
            raise Unsupported.of(
                "derivative",
                "Inside a layer, a loss can't be added from a function that is differentiated with "
                "`wrt=`, by `add_loss` or an activity regularizer. Return it, and add it outside.",
            )
        if had_unbuilt_layers and len(variables_in(wrt)[0]) != len(leaves):
            raise RefusedValue.of(
                "closure",
                "The function built a layer of `wrt`, whose weights would get no gradient. Build it "
                "first, with a `keras.Input` or by calling it.",
            )
        scopes.append(scope)
        return result, scope.new_values()

    (result, new_values), pull = linearize(of_values, [list(map(current_value, variables))])

    def pull_to_weights(cotangent: Any) -> Any:
        by_id = dict(zip(map(id, variables), pull((cotangent, None))[0], strict=True))
        return nests.unflatten(structure, [by_id[id(variable)] for variable in leaves])

    point = nests.unflatten(structure, leaves)
    return Linearized(result, pull_to_weights, point, lambda: scopes.pop().pass_on(new_values))
