"""Writes state, unless the call will be run again for its gradient."""

from collections.abc import Sequence
from typing import Any

import keras
import torch
from multigrad.extend import Plugin, Tensor, state_refusal
from multigrad.extend._bundled import draw_refusal, in_rnn_cell, in_stateless_scope, own_value

from multigrad_torch.autodiff import in_transform
from multigrad_torch.compiler import traces_rnn_cell
from multigrad_torch.replicas import is_model_parallel

_OWN_USES = 2  # The variable, and the Python object of its storage.


class TorchVariables(Plugin):
    def write_state(
        self, label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]
    ) -> None:
        if torch.compiler.is_dynamo_compiling():  # A graph recomputes from the values that it read.
            runs_again = traces_rnn_cell()
        else:
            runs_again = self.in_remat() or in_transform() or in_rnn_cell()
        if runs_again:
            raise NotImplementedError(
                state_refusal(label, "`keras.remat`, `vmap`, `vectorized_map` or an RNN cell")
            )
        for variable, value in zip(variables, values, strict=True):
            if torch.compiler.is_exporting():  # An export can't trace `assign`.
                variable.value.copy_(value.detach())
            elif not value.is_meta:  # Keras may build again with real values, in the same scope.
                variable.assign(value.detach())

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach().clone()

    def assign(self, variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
        # torch has no bulk copy for sharded tensors.
        if in_stateless_scope() or not variables or is_model_parallel():
            return super().assign(variables, values)
        with torch.no_grad():  # One call for all, as in torch's own optimizers.
            return torch._foreach_copy_([variable.value for variable in variables], list(values))

    def check_draw(self, label: str, seed: keras.Variable) -> None:
        if torch.compiler.is_dynamo_compiling():  # A graph recomputes from the values that it read.
            return
        if in_transform() or (torch.is_grad_enabled() and self.in_remat()):
            raise NotImplementedError(
                draw_refusal(label, "`keras.remat`, `vmap` or `vectorized_map`")
            )

    def as_value(self, held: Any) -> Tensor:
        # A remat must record the same graph when it runs again, where nothing stands in for a weight.
        return held if self.in_remat() else held.detach()

    def unshare(self, variables: Sequence[keras.Variable]) -> None:
        """Gives a variable new memory if anything else uses the old. Only a private count tells."""
        for tensor in map(own_value, variables):
            if torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > _OWN_USES:
                tensor.data = tensor.data.clone()

    def in_remat(self) -> bool:
        """A checkpoint shows only in the hooks that it sets for saved tensors, which are private."""
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
