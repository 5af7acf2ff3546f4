"""Host calls: direct when tensors are plain, and otherwise through a `torch.library` operator."""

import functools
from collections.abc import Callable, Sequence

import torch
from multigrad.extend import (
    ForeignFunction,
    HostFunction,
    Plugin,
    ResultSpec,
    Tensor,
    Unsupported,
    export_refusal,
    is_building,
)

from multigrad_torch.functions import in_torch_func


class TorchHostCalls(Plugin):
    def host_call(
        self,
        label: str,
        function: HostFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        return self._call(label, functools.partial(_run, function), inputs, results)

    def foreign_call(
        self, foreign: ForeignFunction, inputs: Sequence[Tensor], results: Sequence[ResultSpec]
    ) -> Sequence[Tensor] | None:
        return self._call(
            foreign.label, functools.partial(_share, foreign, results), inputs, results
        )

    def _call(
        self,
        label: str,
        run: Callable[[Sequence[Tensor]], list[Tensor]],
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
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
    foreign: ForeignFunction, results: Sequence[ResultSpec], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Lends the inputs' memory by DLPack. Results are copied, as the other engine may still own them."""
    lent = [
        foreign.guest.from_host(x.detach().resolve_conj().resolve_neg().contiguous())
        for x in inputs
    ]
    outputs = map(torch.from_dlpack, foreign.compiled(*lent))
    like = {"device": inputs[0].device, "copy": True, "memory_format": torch.contiguous_format}
    return [
        y.to(dtype=getattr(torch, spec.dtype), **like)
        for y, spec in zip(outputs, results, strict=True)
    ]
