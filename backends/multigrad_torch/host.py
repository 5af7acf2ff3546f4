"""Host calls: direct when tensors are plain, and otherwise through a `torch.library` operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import (
    Guest,
    GuestFunction,
    HostFunction,
    Plugin,
    ResultSpec,
    Tensor,
    Unsupported,
    export_refusal,
    is_building,
)

from multigrad_torch.exports import is_exporting
from multigrad_torch.graphs import in_torch_func


class TorchHostCalls(Plugin):
    def host_call(
        self,
        label: str,
        function: HostFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        return self._call(label, functools.partial(_run, function), inputs, results)

    def shared_call(
        self,
        label: str,
        guest: Guest,
        function: GuestFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        if guest.name == "torch":
            return list(map(torch.as_tensor, function(inputs, lambda x: x)))
        return self._call(
            label, functools.partial(_share, guest, function, results), inputs, results
        )

    def _call(
        self,
        label: str,
        run: Callable[[Sequence[Tensor]], list[Tensor]],
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        if is_exporting() or torch.jit.is_tracing():
            raise Unsupported.of("export", export_refusal(label))
        dtypes = [getattr(torch, spec.dtype) for spec in results]
        if is_building():  # When the meta device fails, Keras builds with made-up batches of ones.
            pairs = zip(results, dtypes, strict=True)
            return [inputs[0].new_zeros(spec.shape, dtype=dtype) for spec, dtype in pairs]
        traced = torch.compiler.is_compiling() or not all(map(_is_plain, inputs))
        if not traced and not in_torch_func():
            return run(inputs)
        # Registering the operator would double the time that `import multigrad` takes.
        from multigrad_torch.host_operator import call_operator

        return call_operator(run, inputs, results, traced)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta


def _run(function: HostFunction, inputs: Sequence[Tensor]) -> list[Tensor]:
    arrays = function([x.numpy(force=True) for x in inputs], False)
    # Compiled code expects the strides of the fake results, which are contiguous.
    return [torch.from_numpy(y).contiguous().to(inputs[0].device) for y in arrays]


def _share(
    guest: Guest, function: GuestFunction, results: Sequence[ResultSpec], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Lends the inputs' memory by DLPack. Results are copied, as the other engine may still own them."""
    device = inputs[0].device
    on_cpu = device.type == "cpu" or not guest.has_device(device.type, device.index)

    def lend(x: Tensor) -> Tensor:
        x = x.detach().resolve_conj().resolve_neg().contiguous()
        x = x.cpu() if on_cpu else x
        x = x.clone() if x.data_ptr() % guest.alignment else x
        if not on_cpu:  # The guest's stream does not wait for this one's.
            torch.get_device_module(device).current_stream(device).synchronize()
        return guest.from_host(x)

    def take(y: Any, spec: ResultSpec) -> Tensor:
        y = (
            torch.from_numpy(y)
            if isinstance(y, np.ndarray)
            else torch.from_dlpack(guest.to_dlpack(y, on_cpu))
        )
        return y.to(
            device, getattr(torch, spec.dtype), copy=True, memory_format=torch.contiguous_format
        )

    outputs = function(inputs, lend)
    taken = list(map(take, outputs, results))
    if not on_cpu:  # The guest may reuse the memory of its outputs as soon as they are dropped.
        torch.get_device_module(device).current_stream(device).synchronize()
    return taken
