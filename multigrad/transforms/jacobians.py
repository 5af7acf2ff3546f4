"""Whole matrices of derivatives."""

import math
from collections.abc import Callable
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import shard_of_step
from multigrad.transforms.arguments import (
    Argnums,
    require_floats,
    require_function,
    require_one_of,
    uncompiled,
)
from multigrad.transforms.gradients import linearized


def jacobian(f: Callable[..., Any], argnums: Argnums = 0, *, wrt: Any = None) -> Callable[..., Any]:
    """Returns the function that gives the Jacobian of `f`, shaped `output.shape + input.shape`.

    With nests, the result is shaped like the output and holds a copy of the input's nest at each
    leaf. It costs one backward pass per output entry. `argnums` and `wrt` are as for `grad`.
    """
    require_function(f)
    require_one_of(argnums, wrt)

    @uncompiled
    def jacobian_of_f(*args: Any, **kwargs: Any) -> Any:
        if wrt is not None and shard_of_step() is not None:
            raise NotImplementedError(
                "On several replicas, a step's `jacobian` by weights would cover only one replica's "
                "rows. Use `grad` of a mean over rows, or one device."
            )
        with linearized(f, argnums, wrt, args, kwargs) as (value, pull):
            require_floats(value, "output")
            outputs, structure = nests.flatten(value)

            def block(index: int) -> Any:
                def pull_one(cotangent: Tensor) -> Any:
                    cotangents = nests.replaced([None] * len(outputs), [index], [cotangent])
                    return pull(nests.unflatten(structure, cotangents))

                return _stack_rows(pull_one, outputs[index])

            return nests.unflatten(structure, [block(index) for index in range(len(outputs))])

    return jacobian_of_f


def _stack_rows(pull: Callable[[Tensor], Any], output: Tensor) -> Any:
    sizes, count = ops.shape(output), ops.size(output)
    if None not in output.shape:
        count = math.prod(sizes)
        if count == 0:
            empty = pull(ops.zeros_like(output))
            return nests.map_leaves(lambda x: ops.zeros((*sizes, *ops.shape(x)), x.dtype), empty)
    basis = ops.reshape(ops.eye(count, dtype=ops.dtype(output)), (count, *sizes))
    structures = []

    def row(cotangent: Tensor) -> list[Tensor]:
        leaves, structure = nests.flatten(pull(cotangent))
        structures.append(structure)
        return leaves

    stacks = plugin().map_rows(row, basis)
    blocks = [ops.reshape(stack, (*sizes, *ops.shape(stack)[1:])) for stack in stacks]
    return nests.unflatten(structures[0], blocks)
