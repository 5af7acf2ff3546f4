"""Host calls: direct when tensors are plain, and otherwise through a `torch.library` operator."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from multigrad.extend import HostFunction, ResultSpec, Tensor, export_refusal, is_building

from multigrad_torch.custom_vjp import in_transform

# An operator takes no Python objects, so it takes a key to this table.
_functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_compiled_functions: list[HostFunction] = []
_keys = itertools.count()


def host_call(
    label: str, function: HostFunction, inputs: Sequence[Tensor], results: Sequence[ResultSpec]
) -> Sequence[Tensor]:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise NotImplementedError(export_refusal(label))
    dtypes = [getattr(torch, spec.dtype) for spec in results]
    if is_building():  # When the meta device fails, Keras builds with made-up batches of ones.
        pairs = zip(results, dtypes, strict=True)
        return [inputs[0].new_zeros(spec.shape, dtype=dtype) for spec, dtype in pairs]
    traced = torch.compiler.is_compiling() or not all(map(_is_plain, inputs))
    if not traced and not in_transform():
        return _run(function, inputs)
    _functions[key := next(_keys)] = function
    if traced:
        _compiled_functions.append(function)
    sizes = [size for spec in results for size in spec.shape]
    ranks = [len(spec.shape) for spec in results]
    return _operator(list(inputs), key, sizes, ranks, " ".join(spec.dtype for spec in results))


def _is_plain(x: Tensor) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta


def _run(function: HostFunction, inputs: Sequence[Tensor]) -> list[Tensor]:
    arrays = function([x.numpy(force=True) for x in inputs], False)
    # Compiled code expects the strides of the fake results, which are contiguous.
    return [torch.from_numpy(y).contiguous().to(inputs[0].device) for y in arrays]


@torch.library.custom_op("multigrad::host_call", mutates_args=())
def _operator(
    inputs: list[torch.Tensor], key: int, sizes: list[int], ranks: list[int], dtypes: str
) -> list[torch.Tensor]:
    return _run(_functions[key], inputs)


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
