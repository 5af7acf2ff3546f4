"""A torch module, as the source of a layer's variables and of the functions that it calls."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import Tensor

from multigrad_torch.borrowed import as_array
from multigrad_torch.module_calls import ModuleCall, has_values
from multigrad_torch.parameter_hooks import ParameterHooks
from multigrad_torch.pullbacks import lock
from multigrad_torch.tracing import tensors_in

_TORCH_S_OWN = frozenset(vars(torch.nn.Module()))
# Of those, a call may add to these, as Hugging Face's models add hooks when first asked for their states.
_REGISTRIES = sorted(
    name
    for name, value in vars(torch.nn.Module()).items()
    if isinstance(value, dict) and "state_dict" not in name
)


class ModuleAdapter:
    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(
                f"TorchLayer takes a `torch.nn.Module`, or a function that makes one, not {module!r:.60}."
            )
        if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
            raise TypeError(
                "TorchLayer got a TorchScript module, whose tensors can't be swapped for Keras's. Pass "
                "the module that it was scripted from."
            )
        self.module = module
        self.parameters, self.buffers = (
            dict(module.named_parameters()),
            dict(module.named_buffers()),
        )
        if any(map(torch.nn.parameter.is_lazy, self.parameters.values())):
            raise ValueError(
                "TorchLayer got a lazy module that has no shapes yet. Call it once first."
            )
        for name, x in self.parameters.items():
            if x.is_complex() and x.requires_grad:
                raise TypeError(
                    f"TorchLayer got a module whose parameter {name!r} is complex, and Keras's "
                    "optimizers update complex weights differently on each backend. Keep it as pairs of "
                    "floats, and join them with `torch.view_as_complex`."
                )
        dtypes = {x.dtype for x in self.parameters.values() if x.is_floating_point()}
        self.is_float64 = torch.float64 in dtypes
        # Floats in the module's own precision follow the layer's. The rest keep their dtype.
        self.fixed_dtypes = {
            name: x.dtype
            for name, x in (self.parameters | self.buffers).items()
            if x.dtype not in {*dtypes, torch.float32}
        }
        names = {id(x): name for name, x in (self.parameters | self.buffers).items()}
        # Each place that holds one of the tensors. A tied one has several.
        self.places = [
            (holder, key, names[id(x)])
            for each in module.modules()
            for holder in (each._parameters, each._buffers)
            for key, x in holder.items()
            if x is not None
        ]
        # On a GPU, a recurrent module moves these into one block of memory, for cuDNN.
        self.packed = {
            names[id(x)]
            for each in module.modules()
            if isinstance(each, torch.nn.RNNBase)
            for x in each.parameters()
        }
        self.hooks = {name: ParameterHooks(name, x) for name, x in self.parameters.items()}

    def bound_to(self, call: Any, training: bool, is_frozen: bool, dtype: str) -> ModuleCall:
        return ModuleCall(self, call, training, is_frozen, dtype)

    def records_graph(self, inputs: Sequence[Tensor]) -> bool:
        """Whether plain autograd will differentiate a call on these."""
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        return is_recorded and all(map(has_values, inputs))

    def trained_ids(self) -> dict[int, str]:
        """The name of each trained parameter, by an `id` that shows ties to other modules."""
        return {id(x): name for name, x in self.parameters.items() if x.requires_grad}

    def code(self) -> Iterator[tuple[str, Any]]:
        """What a call runs: each module and its `forward`, and the parameters' hooks."""
        for path, each in self.module.named_modules(prefix="module"):
            yield from ((path, each), (path, type(each).forward))
        for name, x in self.parameters.items():
            yield from ((name, hook) for hook in (x._backward_hooks or {}).values())

    def attributes(self) -> Iterator[tuple[str, Any, list[str]]]:
        """Each module, with the attributes in which a call may read or leave a value."""
        for path, each in self.module.named_modules(prefix="module"):
            yield path, each, [*sorted(vars(each).keys() - _TORCH_S_OWN), *_REGISTRIES]

    def switches(self) -> tuple[bool | str, ...]:
        """Each string among the attributes, and whether each number, such as a dropout rate, is zero."""
        with lock:
            items = (item for each in self.module.modules() for item in vars(each).items())
            plain = (
                x for name, x in items if type(x) in (bool, int, float, str) and name != "training"
            )
            return tuple(x if type(x) is str else bool(x) for x in plain)

    def entries(self) -> Iterator[tuple[str, np.ndarray, bool]]:
        """Each tensor's name, value and whether it is trained. A tied one comes once."""
        for name, x in (self.parameters | self.buffers).items():
            yield name, as_array(x), name in self.parameters and x.requires_grad

    def copy_with(self, values: Mapping[str, np.ndarray]) -> torch.nn.Module:
        with lock:
            # torch can't copy a computed tensor, such as the weight that `weight_norm` leaves.
            computed = tensors_in([vars(each) for each in self.module.modules()])
            memo = {id(x): x.detach().clone() for x in computed if not x.is_leaf}
            module = copy.deepcopy(self.module, memo)
        with torch.no_grad():
            for name, x in (*module.named_parameters(), *module.named_buffers()):
                if name in values:  # A call may have added a buffer.
                    x.copy_(torch.tensor(values[name]))
        return module
