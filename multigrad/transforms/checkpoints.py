"""`checkpoint`: a function that keeps nothing for its gradient, and is computed again instead."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from multigrad.base import nests
from multigrad.base.keras_internals import is_building
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor, Tensors
from multigrad.transforms.arguments import Function, require_function, uncompiled
from multigrad.transforms.bodies import run_body
from multigrad.transforms.signatures import (
    Signature,
    each_as_tensor,
    is_plain_tensor,
    name_of,
    split_results,
)
from multigrad.variables.carrier import Carrier
from multigrad.variables.visits import recorded_runs

_REMEDY = "or call it without `multigrad.checkpoint`."


def checkpoint(f: Function) -> Function:
    """Returns a function that does what `f` does, in less memory and more time under a gradient.

    Only the arguments are kept, and `f` runs again in the backward pass. `f` may use layers, draw and
    assign: variables change once, and both runs see the same draws.

    A checkpoint saves no memory while places are watched, nor:

    - under `vmap`, except on JAX;
    - on TensorFlow, inside a compiled `ops.cond` or loop of Keras's, around a `TFSMLayer`, or around
      foreign code that draws or changes state, which JAX and torch refuse;
    - on torch, inside `keras.remat`;
    - on MLX, if `f` closes over a tensor that is being differentiated.

    On torch, a weight may not change between the checkpoint and its gradient.

    Args:
        f: Any function or layer. Arguments that aren't tensors or arrays reach it unchanged.

    Examples:
        >>> float(mg.grad(mg.checkpoint(lambda x: x**3))(2.0))
        12.0
    """
    require_function(f)
    label = f"The checkpointed function {name_of(f)!r}"

    @uncompiled
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_building() or recorded_runs():  # A place's value could not leave a checkpoint.
            return f(*args, **kwargs)
        signature, inputs = Signature.split((args, kwargs), _is_array)
        of_results: list[Signature] = []

        def flat(inputs: Tensors) -> list[Tensor]:
            args, kwargs = signature.join(list(map(plugin().immutable, inputs)))
            of_result, results = split_results(f(*args, **kwargs), label)
            of_results.append(of_result)
            return results

        def run() -> Any:
            results = checkpointed(
                Carrier(label), flat, each_as_tensor(inputs, lambda _: "an argument")
            )
            return of_results[0].join(results)

        return run_body(label, _REMEDY, [f, *signature.leaves], run)

    return functools.update_wrapper(call, f, updated=())  # type: ignore[return-value]


def checkpointed(
    carrier: Carrier, function: Callable[[Tensors], list[Tensor]], inputs: Tensors
) -> list[Tensor]:
    """`checkpoint` on flat lists."""
    count = len(inputs)

    def pure(tensors: Tensors) -> list[Tensor]:
        results, values, losses = carrier.call(tensors[count:], function, tensors[:count])
        return [*values, *losses, *results]

    outputs = carrier.until_found(lambda values: plugin().checkpoint(pure, [*inputs, *values]))
    values, losses, results = nests.cut(outputs, len(carrier.variables), len(carrier.loss_sources))
    carrier.pass_on(values, losses)
    return results


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or is_plain_tensor(leaf)
