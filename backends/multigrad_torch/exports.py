"""Exports that turn each variable into a constant, such as that of `torch.onnx`.

For a batch of unknown size, Keras exports by `torch.jit.trace`. That really runs the model, on
made-up inputs, and records only the path that those take.
"""

# mypy: disable-error-code="safe-super"

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from multigrad.extend import Plugin, Pullback, Rule, Tensor
from multigrad.extend._bundled import ONNX, FrozenFiles, Interception, file_being_written

from multigrad_torch.traced_reads import refusing_frozen_reads

_FILES = {
    "torch.onnx": ONNX,
    "keras.src.export.openvino": "an OpenVINO file",
    "keras.src.export.litert": "a LiteRT file",
    "torch.jit._trace": "a trace of `torch.jit`",
}
_TAKE = Interception((torch, "take_along_dim"))


class TorchExports(FrozenFiles):
    _format_with_variables = "torch"

    def _frozen_file(self) -> str | None:
        return _file_being_written() if _is_recording() else None

    def run_as_written(
        self,
        label: str,
        function: Callable[..., Any],
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> Any:
        if not torch.jit.is_tracing():
            return super().run_as_written(label, function, constants, tensors)
        with _traced(label):
            return function(constants, tensors)

    def exportable(self, label: str) -> contextlib.AbstractContextManager[Any]:
        return _traced(label) if torch.jit.is_tracing() else super().exportable(label)

    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not torch.jit.is_tracing():
            return super().custom_vjp(rule, inputs)
        # Inside an `autograd.Function`, the tracer loses sight of sizes that were read outside it.
        results = rule.forward([x.detach() for x in inputs])
        if any(y.requires_grad for y in results):
            raise rule.closure_error()
        return super().custom_vjp(_Finished(rule, len(inputs)), [*inputs, *results])

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        _refuse_tracer("A derivative inside the model")  # Autograd's sizes would become constants.
        return super().vjp(function, primals)

    def vmap(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        at_once: int | None = None,
    ) -> Sequence[Tensor]:
        _refuse_tracer("`multigrad.vmap`")
        if self._frozen_file():  # It can't hold an op under `torch.vmap`, so it loops.
            return Plugin.vmap(self, function, inputs)
        return super().vmap(function, inputs, at_once)

    def scan(
        self, body: Callable[..., Any], carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if torch.jit.is_tracing() and xs[0].shape[0] == 1:  # Keras puts 1 for an unknown size.
            raise NotImplementedError(
                "An export from torch unrolls `multigrad.Recurrent`, so it must know the number of time "
                "steps. Give that in `input_signature`. If it is 1, give the batch size too."
            )
        return super().scan(body, carry, xs)

    def ensure_shapes(
        self, tensors: Sequence[Tensor], shapes: Sequence[Sequence[Any]], message: str
    ) -> list[Tensor]:
        """Only in a trace are sizes unknown. It drops assertions, but keeps a `stack` that fails."""
        pairs = list(zip(tensors, shapes, strict=True))
        if any(tuple(x.shape) != tuple(shape) for x, shape in pairs):
            raise ValueError(message)
        return [torch.stack([x, x.new_zeros(shape)])[0] for x, shape in pairs]


@contextlib.contextmanager
def _traced(label: str) -> Iterator[None]:
    with refusing_frozen_reads(label), _TAKE.by(_gather):
        yield


def _refuse_tracer(label: str) -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError(
            f"{label} can't be exported through `torch.jit.trace`, which Keras uses for a batch of "
            "unknown size, and where `torch.export` fails. Give every size in `input_signature`, or "
            "export from another backend."
        )


def _is_recording() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _file_being_written() -> str | None:
    return file_being_written(_FILES)


class _Finished:
    """A rule whose forward has run. It takes that rule's `count` inputs, and then its results."""

    def __init__(self, rule: Rule, count: int) -> None:
        self.rule, self.count = rule, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rule, name)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(inputs[self.count :])

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return self.rule.residuals(inputs[: self.count], results)

    def backward(self, residuals: Any, cotangents: Any, needs: Sequence[bool]) -> list[Any]:
        gradients = self.rule.backward(residuals, cotangents, needs[: self.count])
        return [*gradients, *[None] * len(needs[self.count :])]


def _gather(
    proceed: Callable[..., Any], x: Tensor, indices: Tensor, dim: int | None = None
) -> Tensor:
    """`take_along_dim` has no ONNX form in a trace. It is a `gather` that broadcasts."""
    if dim is None:
        return x.flatten()[indices.flatten()]
    wide = x + torch.zeros_like(indices.narrow(dim, 0, 1), dtype=x.dtype)
    return wide.gather(dim, indices + torch.zeros_like(x.narrow(dim, 0, 1), dtype=indices.dtype))
