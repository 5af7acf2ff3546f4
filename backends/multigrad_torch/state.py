"""Variables and steps. State is written unless the call will be run again for its gradient."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import torch
from multigrad.extend import Plugin, Tensor, in_rnn_cell, mode, writes_are_seen

from multigrad_torch.borrowed import uses_of
from multigrad_torch.checkpoints import in_any_checkpoint, in_remat
from multigrad_torch.compiler import traces_rnn_cell
from multigrad_torch.exports import is_exporting
from multigrad_torch.graphs import in_torch_func
from multigrad_torch.immutable import Rebinding, immutable
from multigrad_torch.replicas import is_model_parallel
from multigrad_torch.traced_reads import RefusingFrozenReads

_OWN_USES = 2  # The variable, and the Python object of its storage.

# On a GPU, Inductor may compute a new state only after the optimizer has changed the weights that it
# depends on. It can't delay the input of an operator that it doesn't know.
_LIBRARY = torch.library.Library("multigrad", "FRAGMENT")
_LIBRARY.define("settled(Tensor x) -> Tensor")
_LIBRARY.impl("settled", torch.clone, "CompositeExplicitAutograd")


class TorchState(Plugin):
    immutable = staticmethod(immutable)

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach().clone()

    def read_again(
        self, variables: Sequence[keras.Variable], earlier: list[Tensor]
    ) -> list[Tensor]:
        held = [each._value for each in variables]
        is_plain = held and not (writes_are_seen() or is_model_parallel())
        if not is_plain or earlier[0].is_inference() or earlier[0].device != held[0].device:
            return super().read_again(variables, earlier)
        with torch.no_grad():
            torch._foreach_copy_(earlier, held)
        return earlier

    def as_value(self, held: Any) -> Tensor:
        # A remat must record the same graph when it runs again, where nothing stands in for a weight.
        if in_remat():
            return held
        if held.requires_grad and (call := mode().notes.get("jit")):
            if call.keeps_graph:
                return held.clone()
            call.has_dropped_weights = True
        return held.data  # Unlike `detach`, it has a count of edits of its own.

    def copy_on_write(self, variables: Sequence[keras.Variable]) -> None:
        """Gives a variable new memory if anything else uses the old."""
        for variable in variables:
            tensor = variable._value
            if uses_of(tensor.untyped_storage()) > _OWN_USES:
                tensor.data = tensor.data.clone()

    def assign(
        self,
        variables: Sequence[keras.Variable],
        values: Sequence[Tensor],
        as_constants: bool = False,
    ) -> None:
        if as_constants and is_exporting():  # An export can't trace `assign`.
            for variable, value in zip(variables, values, strict=True):
                variable.value.copy_(value.detach())
        elif as_constants and torch.compiler.is_dynamo_compiling():
            for variable, value in zip(variables, values, strict=True):
                variable.assign(torch.ops.multigrad.settled(value.detach()))
        elif as_constants or not variables or not _copies_in_bulk():
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value.detach() if as_constants else value)
        else:
            with torch.no_grad():  # One call for all, as in torch's own optimizers.
                torch._foreach_copy_([variable.value for variable in variables], list(values))

    def repeats(
        self, use: str, variables: Sequence[keras.Variable], values: Sequence[Tensor] = ()
    ) -> str | None:
        if use in ("weight", "read"):
            return "`keras.remat`" if use == "weight" and in_remat() else None
        # A compiled graph recomputes from the values that it read.
        is_compiled = torch.compiler.is_dynamo_compiling()
        if use in ("effect", "pullback"):
            if torch.compiler.is_compiling():
                return "`torch.compile` or an export"
            if use == "effect" and in_torch_func():
                return "`vectorized_map` or `torch.func`"
            return "`keras.remat` or a checkpoint" if in_any_checkpoint() else None
        if use == "draw":
            if not is_compiled and (in_torch_func() or (torch.is_grad_enabled() and in_remat())):
                return "`keras.remat`, `vmap` or `vectorized_map`"
        elif traces_rnn_cell() if is_compiled else in_remat() or in_torch_func() or in_rnn_cell():
            return "`keras.remat`, `vmap`, `vectorized_map` or an RNN cell"
        return None

    def stepping(self, label: str, lock: Any = None) -> contextlib.AbstractContextManager[Any]:
        if torch.compiler.is_dynamo_compiling():  # It can't hold a lock.
            return Rebinding()
        block = super().stepping(label, lock)
        return _both(block, RefusingFrozenReads(label)) if torch.jit.is_tracing() else block


def _copies_in_bulk() -> bool:
    """Whether variables can be assigned by one `_foreach_copy_`.

    torch has no bulk copy for sharded tensors. On a GPU, Inductor may make one before it has computed all
    that depends on the old values.
    """
    return not (torch.compiler.is_dynamo_compiling() or writes_are_seen() or is_model_parallel())


@contextlib.contextmanager
def _both(
    first: contextlib.AbstractContextManager[Any], second: contextlib.AbstractContextManager[Any]
) -> Iterator[None]:
    with first, second:
        yield
