"""A torch module as a pure function of its parameters, its buffers and a seed."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import Tensor
from multigrad.extend._bundled import map_leaves
from torch._subclasses.fake_tensor import is_fake

# A call swaps the module's tensors and seeds torch's one generator, and engines call from many threads.
_lock = threading.RLock()


class ModuleAdapter:
    def __init__(self, module: Any, to_numpy: Callable[[Tensor], np.ndarray]) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(
                f"TorchLayer takes a `torch.nn.Module`, or a function that makes one, not {module!r:.60}."
            )
        self.module, self.to_numpy = module, to_numpy
        self.parameters, self.buffers = (
            dict(module.named_parameters()),
            dict(module.named_buffers()),
        )
        if any(map(torch.nn.parameter.is_lazy, self.parameters.values())):
            raise ValueError(
                "TorchLayer got a lazy module that has no shapes yet. Call it once first."
            )
        self.is_float64 = any(x.dtype == torch.float64 for x in self.parameters.values())

    def entries(self) -> Iterator[tuple[str, np.ndarray, bool]]:
        """Each tensor's name, value and whether it is trained. A tied one comes once."""
        for name, x in (self.parameters | self.buffers).items():
            yield name, self.to_numpy(x), name in self.parameters and x.requires_grad

    def copy_with(self, values: Mapping[str, np.ndarray]) -> torch.nn.Module:
        with _lock:
            module = copy.deepcopy(self.module)
        with torch.no_grad():
            for name, x in (*module.named_parameters(), *module.named_buffers()):
                x.copy_(torch.tensor(values[name]))
        return module

    def run(
        self,
        values: Mapping[str, Tensor],
        tensors: Sequence[Tensor],
        seed: Tensor | None,
        *,
        call: Any,
        training: bool,
        is_frozen: bool,
        dtype: str,
    ) -> tuple[Any, dict[str, Tensor]]:
        """Returns the output, and the buffers that moved. `call` has `...` in each tensor's place."""
        given = iter(tensors)
        # Copies, as a module may change its input or a buffer in place.
        args, kwargs = map_leaves(lambda leaf: next(given).clone() if leaf is ... else leaf, call)
        buffers = {name: values[name].detach().clone() for name in self.buffers}
        versions, state = {name: x._version for name, x in buffers.items()}, {**values, **buffers}
        device, is_mixed = next(iter([*tensors, *values.values()])).device, "16" in dtype
        with (
            _lock,
            self._in_mode(training, is_frozen),
            _seeded(seed, device),
            torch.autocast(device.type, getattr(torch, dtype))
            if is_mixed
            else contextlib.nullcontext(),
        ):
            output = torch.func.functional_call(self.module, state, tuple(args), kwargs)
            moved = {
                name: state[name].detach()
                for name, old in buffers.items()
                if not is_frozen
                and (
                    state[name] is not old or old._version != versions[name] or self._may_move(name)
                )
            }
        if is_mixed:
            output = map_leaves(
                lambda y: y.to(getattr(torch, dtype)) if y.is_floating_point() else y, output
            )
        return output, moved

    def _may_move(self, name: str) -> bool:
        """Batch normalization moves its statistics without counting the edit."""
        owner = self.module.get_submodule(name.rpartition(".")[0])
        return owner.training and self.buffers[name].is_floating_point()

    @contextlib.contextmanager
    def _in_mode(self, training: bool, is_frozen: bool) -> Iterator[None]:
        """As in Keras, a frozen normalization uses its statistics, and dropout goes on."""
        modes = [(each, each.training) for each in self.module.modules()]
        was_fast = torch.backends.mha.get_fastpath_enabled()
        # That path runs only without gradients, and gives other values at padded places.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            self.module.train(training)
            for each, _ in modes if is_frozen else ():
                each.training = each.training and next(each.buffers(recurse=False), None) is None
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)
            for each, mode in modes:
                each.training = mode


@contextlib.contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """Gives both passes the same draws, and leaves torch's generator as it was."""
    if seed is None or is_fake(seed) or seed.is_meta:
        yield
        return
    engine = torch.get_device_module(device)
    generator = (
        torch.default_generator if device.type == "cpu" else engine.default_generators[device.index]
    )
    before = generator.get_state()
    generator.manual_seed(int(np.random.SeedSequence(seed.tolist()).generate_state(1)[0]))
    try:
        yield
    finally:
        generator.set_state(before)
