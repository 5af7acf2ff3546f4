"""Exports that turn each variable into a constant, such as that of `torch.onnx`.

For a batch of unknown size, Keras exports by `torch.jit.trace`. That really runs the model, on
made-up inputs, and records only the path that those take.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from multigrad.extend import FrozenFile, Plugin, Rule, Tensor, Unsupported, ignoring_last

_FILES = {
    "torch.onnx": FrozenFile("an ONNX file", "torch", is_onnx=True),
    "keras.src.export.openvino": FrozenFile("an OpenVINO file", "torch"),
    "keras.src.export.litert": FrozenFile("a LiteRT file", "torch"),
    "torch.jit._trace": FrozenFile("a trace of `torch.jit`", "torch"),
}
_BY_NAME = {file.name: file for file in _FILES.values()}


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In 2.11, the public function says so under any `torch.compile`."""
    return bool(torch.compiler._is_exporting_flag)


class TorchExports(Plugin):
    def frozen_file(self) -> FrozenFile | None:
        is_recording = torch.jit.is_tracing() or is_exporting()
        name = _file_being_written() if is_recording else None
        return None if name is None else _BY_NAME[name]

    def scan(
        self, body: Callable[..., Any], carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if torch.jit.is_tracing() and xs[0].shape[0] == 1:  # Keras puts 1 for an unknown size.
            raise Unsupported.of(
                "export",
                "An export from torch unrolls `multigrad.Recurrent` and `scan`, so it must know the "
                "number of time steps. Give that in `input_signature`. If it is 1, give the batch "
                "size too.",
            )
        steps = []
        for slices in zip(*map(torch.unbind, self.on_device(xs)), strict=True):
            carry, ys = body(carry, list(slices))
            steps.append(ys)
        # Keras would convert each of them again.
        return carry, [torch.stack(column) for column in zip(*steps, strict=True)]

    def while_loop(
        self, body: Callable[..., Any], carry: list[Tensor], max_steps: int
    ) -> list[Tensor]:
        if torch.jit.is_tracing() or is_exporting():
            raise Unsupported.of(
                "export",
                "An export from torch would keep the number of steps that `multigrad.while_loop` took "
                "once. Use `multigrad.scan`, or export from another backend.",
            )
        return super().while_loop(body, carry, max_steps)

    def ensure_shapes(
        self,
        tensors: Sequence[Tensor],
        shapes: Sequence[Sequence[Any]],
        message: str,
        compare: Callable[[Any, Any], Any] = operator.eq,
    ) -> list[Tensor]:
        """Only in a trace are sizes unknown. It drops assertions, but keeps a `stack` that fails."""
        checked = super().ensure_shapes(tensors, shapes, message, compare)
        if compare is not operator.eq:
            return checked
        pairs = zip(checked, shapes, strict=True)
        return [torch.stack([x, x.new_zeros(shape)])[0] for x, shape in pairs]


def already_run(rule: Rule, inputs: Sequence[Tensor]) -> tuple[Rule, list[Tensor]]:
    """Runs the forward. Returns a rule that only passes on its results, and that rule's inputs.

    Inside an `autograd.Function`, the tracer loses sight of sizes that were read outside it.
    """
    results = rule.forward([x.detach() for x in inputs])
    if any(y.requires_grad for y in results):
        raise rule.closure_error()
    count = len(results)
    return ignoring_last(rule, count, lambda given: list(given[-count:])), [*inputs, *results]


def refuse_tracer(label: str) -> None:
    if torch.jit.is_tracing():
        raise Unsupported.of(
            "export",
            f"{label} can't be exported through `torch.jit.trace`, which Keras uses for a batch of "
            "unknown size, and where `torch.export` fails. Give every size in `input_signature`, or "
            "export from another backend.",
        )


@torch.compiler.assume_constant_result
def _file_being_written() -> str | None:
    file = FrozenFile.being_written(_FILES)
    return None if file is None else file.name
