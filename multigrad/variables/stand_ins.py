"""Guards for differentiating a model at other values than its variables hold.

Those values stand in only during the forward pass. Code that reads a weight again on the way back
would get the variable itself, and so a wrong gradient.
"""

from collections.abc import Iterable, Sequence

import keras
from multigrad.base.keras_internals import all_layers
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Pullback, Tensor
from multigrad.variables.scope import VariableScope


def standing_in(user: str, values: Iterable[tuple[keras.Variable, Tensor]]) -> VariableScope:
    """The scope for the forward pass. `user` names the caller in errors."""
    pairs = list(values)
    varied = {id(variable) for variable, _ in pairs if variable.trainable}

    def refuse_remat(variable: keras.Variable, is_written: bool) -> None:
        if (id(variable) in varied or is_written) and plugin().in_remat():
            raise NotImplementedError(
                f"On this backend, {user} can't differentiate a model that uses "
                f"{variable.path!r} inside `keras.remat` or a `RematScope`. Do without it, or pass "
                "`weight.value` to the function as a positional argument."
            )

    return VariableScope(pairs, refuse_remat)


def refuse_torch_modules(user: str, model: keras.Model) -> None:
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.TorchModuleWrapper) and layer.trainable_weights:
            raise NotImplementedError(
                f"{user} can't differentiate by the weights of {layer.name!r}, a torch module, which "
                "reads them behind Keras's back. Freeze it, or write it with Keras layers."
            )


def pull_without_weights(pull: Pullback, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
    with VariableScope() as scope:
        gradients = pull(cotangents)
    for variable in scope.reads.values():
        if variable.trainable:
            raise ValueError(
                f"A custom gradient reads the weight {variable.path!r}, which does not hold the "
                "point being tried. Pass `weight.value` to that function as an "
                "argument."
            )
    return gradients
