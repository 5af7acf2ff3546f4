"""Checkpoints by `torch.utils.checkpoint`, which runs the Python code again on the way back."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch
import torch.utils.checkpoint
from multigrad.extend import RefusedValue, Replay, Scope, Tensor, is_building, mode, noting

from multigrad_torch.graphs import in_torch_func

_SMALL = 2**14  # Entries, as of a seed or a statistic, which later layers may assign.


def checkpoint(
    function: Callable[[Sequence[Tensor]], list[Tensor]], inputs: Sequence[Tensor]
) -> list[Tensor]:
    # `torch.func` and the exporters can't take its hooks.
    is_recorded = torch.is_grad_enabled() and not (torch.jit.is_tracing() or in_torch_func())
    if not is_recorded or torch.compiler.is_compiling():
        return function(inputs)
    if in_remat():  # Its hooks would hide that of the remat, which repeats each read and write.
        return function(inputs)
    replay, values = Replay(), _Values()

    def marked(inputs: Sequence[Tensor]) -> list[Tensor]:
        with _keeping_while_it_runs(), noting(own_checkpoint=_saving_hooks()):
            watch = Scope(writes="pass", on_write=values.before_write)
            return watch.run(Scope(values.pairs(), on_read=values.read).run, function, inputs)

    # It keeps the random state of the devices that its arguments are on.
    return torch.utils.checkpoint.checkpoint(
        lambda _, *inputs: replay.run(marked, inputs),
        keras.ops.zeros(0),
        *inputs,
        use_reentrant=False,
    )


@contextlib.contextmanager
def _keeping_while_it_runs() -> Iterator[None]:
    """A block that keeps saved tensors, so that a gradient inside the function doesn't restart it."""
    (pack, unpack), boxes = _saving_hooks(), list[list[Any]]()

    def keep(x: Tensor) -> list[Any]:
        if is_building():  # Only the first run does that, and both must save the same tensors.
            return [x.detach(), None]
        boxes.append(box := [x.detach(), pack(x)])
        return box

    try:
        with torch.autograd.graph.saved_tensors_hooks(
            keep, lambda box: unpack(box[1]) if box[0] is None else box[0]
        ):
            yield
    finally:
        while boxes:
            boxes.pop()[0] = None


class _Values:
    """What the first run read. A large one is copied only if it is assigned, as memory is to be saved."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[keras.Variable, Tensor, int]] = {}

    def pairs(self) -> list[tuple[keras.Variable, Tensor]]:
        return [(variable, value) for variable, value, _ in self._kept.values()]

    def read(self, variable: keras.Variable, value: Tensor) -> Tensor:
        if id(variable) not in self._kept:
            is_state = not variable.trainable and value.numel() <= _SMALL
            self._keep(variable, value.clone() if is_state else value.view_as(value))
        _, kept, version = self._kept[id(variable)]
        if kept._version != version:
            raise RefusedValue.of(
                "impure",
                f"On torch, the weight {variable.path!r} was changed between a checkpoint and its "
                "gradient, which needs the old value. Take all gradients before you apply any.",
            )
        return kept

    def before_write(self, variable: keras.Variable, _: Tensor) -> None:
        if id(variable) in self._kept and (kept := self._kept[id(variable)][1])._is_view():
            with torch.enable_grad():
                self._keep(variable, kept.clone())

    def _keep(self, variable: keras.Variable, value: Tensor) -> None:
        self._kept[id(variable)] = variable, value, value._version


def in_any_checkpoint() -> bool:
    """Whether a checkpoint is running, which shows only in its hooks for saved tensors."""
    hooks = _saving_hooks()
    owners = (__name__, "torch.utils.checkpoint")
    return hooks is not None and getattr(hooks[0], "__module__", "") in owners


def in_remat() -> bool:
    """Whether the innermost checkpoint is not multigrad's, and so would repeat each write."""
    return in_any_checkpoint() and _saving_hooks() != mode().notes.get("own_checkpoint")


def _saving_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # Nothing public shows them.
