"""A host call as a `torch.library` operator, which compilers and `vmap` can hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from multigrad.extend import ResultSpec, Tensor

from multigrad_torch.graph_data import Entry, look_up

Function = Callable[[Sequence[Tensor]], list[Tensor]]


def call_operator(
    function: Function, inputs: Sequence[Tensor], results: Sequence[ResultSpec], traced: bool
) -> list[Tensor]:
    entry = Entry(function)
    key = entry.keep_with_graph() if traced else entry.number
    sizes = [size for spec in results for size in spec.shape]
    ranks = [len(spec.shape) for spec in results]
    return _operator(list(inputs), key, sizes, ranks, " ".join(spec.dtype for spec in results))


@torch.library.custom_op("multigrad::host_call", mutates_args=())
def _operator(
    inputs: list[torch.Tensor], key: int, sizes: list[int], ranks: list[int], dtypes: str
) -> list[torch.Tensor]:
    return look_up(key)(inputs)


@_operator.register_fake
def _(inputs: list[Tensor], key: int, sizes: list[int], ranks: list[int], dtypes: str) -> Any:
    remaining = iter(sizes)
    return [
        inputs[0].new_empty([next(remaining) for _ in range(rank)], dtype=getattr(torch, dtype))
        for rank, dtype in zip(ranks, dtypes.split(), strict=True)
    ]


@_operator.register_vmap
def _(info: Any, axes: Any, inputs: list[Tensor], *constants: Any) -> Any:
    def row(index: int) -> list[Tensor]:
        pairs = zip(inputs, axes[0], strict=True)
        return [x if axis is None else x.select(axis, index) for x, axis in pairs]

    rows = [_operator(row(index), *constants) for index in range(info.batch_size)]
    outputs = [torch.stack(column) for column in zip(*rows, strict=True)]
    return outputs, [0] * len(outputs)
