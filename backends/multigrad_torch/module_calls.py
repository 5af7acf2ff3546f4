"""A call of a torch module, as a function of its parameters, its buffers and a seed.

The module holds the call's tensors and mode for the forward, and again for each backward pass. So a
checkpoint or a hook finds the module as the forward left it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import Fields, RefusedValue, Tensor, Unfit, Unsupported, map_leaves
from torch._subclasses.fake_tensor import is_fake

from multigrad_torch.graphs import in_torch_func
from multigrad_torch.hooks import CUSTOM_FUNCTIONS
from multigrad_torch.kernels import recurrent_without_cudnn
from multigrad_torch.programs import memory_of
from multigrad_torch.pullbacks import around_each_pull, lock
from multigrad_torch.tracing import running_tracer

Tensors = dict[str, Tensor]
Modes = dict[torch.nn.Module, bool]
_NEEDS_LOOP = (
    "Under `torch.func`, a TorchLayer can't run a checkpoint, a hook or a custom gradient, as it would not "
    "find the module's weights on the way back. Use `multigrad.vmap` and `multigrad.grad`."
)


class ModuleCall:
    """The calls of one kind. `call` holds the arguments, with `...` in each tensor's place.

    Attributes:
        draws: Whether its traces drew from torch's generator. `None` if there are none.
        moving: The buffers that its traces wrote to. Each call returns them, even if they stay equal.
    """

    def __init__(
        self, adapter: Any, call: Any, training: bool, is_frozen: bool, dtype: str
    ) -> None:
        self.adapter, self.call, self.training, self.is_frozen = adapter, call, training, is_frozen
        self.half = getattr(torch, dtype) if "16" in dtype else None
        self.draws: bool | None = None
        self.moving: set[str] = set()

    def __call__(
        self, values: Mapping[str, Tensor], tensors: Sequence[Tensor], seed: Tensor | None
    ) -> tuple[Any, Tensors]:
        """Returns the output, and the buffers that moved."""
        adapter, given = self.adapter, iter(tensors)
        device = next(iter([*tensors, *values.values()])).device
        values = {name: self._as_in_module(name, x) for name, x in values.items()}
        with lock, self._in_settings(None if self.draws is False else seed, device):
            args, kwargs = map_leaves(
                lambda x: self._as_data(next(given)) if x is ... else x, self.call
            )
            start = {name: self._stand_in(name, x) for name, x in values.items()}
            memories = {name: memory_of(x) for name, x in start.items() if not in_torch_func()}
            for name in adapter.packed if device.type == "cuda" else ():
                start[name] = start[name].clone()  # Keras's variable must stay where it is.
                memories.pop(name, None)
            state, modes = dict(start), Modes()
            with self._holding(state, modes):
                self._set_mode()
                output = adapter.module(*args, **kwargs)
        written = {
            name
            for name, x in state.items()
            if x is not start[name] or (name in memories and memory_of(x) != memories[name])
        }
        if replaced := written & adapter.parameters.keys():
            raise Unfit(
                f"replaces its parameter {min(replaced)!r}, which only Keras's optimizer may change. "
                "Set a `constraint` on the Keras variable, or compute the new value under another name."
            )
        for name in adapter.parameters if running_tracer() else ():
            if start[name]._backward_hooks:
                raise Unfit(
                    f"puts a hook on its parameter {name!r} in `forward`, where it would last for one call. "
                    "Register it in `__init__`."
                )
        moved = self._moved(values, state, written)
        still = {name: values[name] for name in adapter.buffers if name not in moved}
        around_each_pull(functools.partial(self._for_pull, state, modes, still))
        if tracer := running_tracer():
            self.draws = self.draws or tracer.draws
        return map_leaves(self._as_output, _with_fields(output)), {} if self.is_frozen else moved

    def _as_in_module(self, name: str, x: Tensor) -> Tensor:
        if name.endswith("num_batches_tracked") and running_tracer() and is_fake(x):
            # With `momentum=None`, batch normalization reads this count. No shape depends on it.
            return torch.zeros(x.shape, dtype=x.dtype)
        return x.to(self.adapter.fixed_dtypes[name]) if name in self.adapter.fixed_dtypes else x

    def _as_data(self, x: Tensor) -> Tensor:
        """A copy, which the module may edit. In a trace, as in a batch, it may set `requires_grad`."""
        return (x.detach() if running_tracer() and self.adapter.parameters else x).clone()

    def _stand_in(self, name: str, x: Tensor) -> Tensor:
        if name in self.adapter.buffers:  # A copy, which the module may edit.
            return x.detach().clone()
        is_varied = torch.is_grad_enabled() and (
            in_torch_func() or (x.requires_grad and not _is_exported())
        )
        return self.adapter.hooks[name].on(x) if is_varied else x

    def _as_output(self, y: Any) -> Any:
        return y.to(self.half) if self.half and torch.is_tensor(y) and y.is_floating_point() else y

    def _set_mode(self) -> None:
        """As in Keras, a frozen normalization uses its statistics, and dropout goes on."""
        self.adapter.module.train(self.training)
        for each in self.adapter.module.modules() if self.is_frozen else ():
            if each._buffers.get("running_mean") is not None:
                each.training = False

    def _moved(self, old: Mapping[str, Tensor], new: Tensors, written: set[str]) -> Tensors:
        tracer, moved = running_tracer(), {}
        for name in self.adapter.buffers:
            x = new[name]
            if x is None or x.shape != old[name].shape:
                raise ValueError(
                    f"The module resizes or removes its buffer {name!r}, but a Keras variable has a fixed "
                    "shape. Give the buffer its full size from the start."
                )
            is_written = name in written or name in self.moving
            if is_written or (memory_of(x) in tracer.written if tracer else _differ(x, old[name])):
                moved[name] = x.detach()
        if tracer:
            self.moving.update(moved)
        return moved

    @contextlib.contextmanager
    def _in_settings(self, seed: Tensor | None, device: torch.device) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if seed is not None and not (is_fake(seed) or seed.is_meta):
                stack.enter_context(_seeded(seed, device))
            if self.half:
                stack.enter_context(torch.autocast(device.type, self.half))
            if self.adapter.packed and torch.is_grad_enabled() and not self.training:
                # In inference, cuDNN keeps nothing for a backward.
                stack.enter_context(recurrent_without_cudnn())
            if in_torch_func():
                stack.enter_context(CUSTOM_FUNCTIONS.by(_refuse_in_torch_func))
                stack.enter_context(torch.autograd.graph.disable_saved_tensors_hooks(_NEEDS_LOOP))
            yield

    @contextlib.contextmanager
    def _holding(self, state: Tensors, modes: Modes) -> Iterator[None]:
        """A block in which the module has these tensors and modes. They take in what it changes."""
        places, mha = self.adapter.places, torch.backends.mha
        own, was_fast = [holder[key] for holder, key, _ in places], mha.get_fastpath_enabled()
        own_modes, given = (
            {each: each.training for each in self.adapter.module.modules()},
            dict(state),
        )
        try:
            # That path runs only without gradients, and gives other values at padded places.
            mha.set_fastpath_enabled(False)
            for holder, key, name in places:
                holder[key] = state[name]
            _set_modes(modes)
            yield
            modes.update((each, each.training) for each in own_modes)
            state.update(
                (name, x) for held, key, name in places if (x := held.get(key)) is not given[name]
            )
        finally:
            mha.set_fastpath_enabled(was_fast)
            for (holder, key, _), x in zip(places, own, strict=True):
                holder[key] = x
            _set_modes(own_modes)

    @contextlib.contextmanager
    def _for_pull(self, state: Tensors, modes: Modes, still: Tensors) -> Iterator[None]:
        """A checkpoint moves its statistics a second time. That is dropped: buffers move once per call."""
        with self._holding(state, modes):
            yield
        for name, old in still.items():
            if _differ(state[name], old):
                raise RefusedValue.of(
                    "state",
                    f"A torch module changes its buffer {name!r} in the backward pass, where no Keras "
                    "variable can be assigned. Keep that value in a plain attribute.",
                )


def has_values(x: Tensor) -> bool:
    return not (in_torch_func() or _is_exported() or x.is_meta or is_fake(x))


def _is_exported() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _differ(new: Tensor, old: Tensor) -> bool:
    """Only the values show an edit through `.data`."""
    if not has_values(new) or torch.equal(new := new.to_dense(), old := old.to_dense()):
        return False
    return not torch.allclose(new, old, 0, 0, equal_nan=True)


def _set_modes(modes: Modes) -> None:
    for each, is_training in modes.items():
        vars(each)["training"] = is_training


def _with_fields(output: Any) -> Any:
    """Turns each record, such as a Hugging Face `ModelOutput`, into a nest that has the same attributes."""
    if dataclasses.is_dataclass(output) and not isinstance(output, type):
        found = ((each.name, getattr(output, each.name)) for each in dataclasses.fields(output))
        items = output.items() if isinstance(output, dict) else found
        return Fields((name, _with_fields(x)) for name, x in items if x is not None)
    if type(output) is dict:
        return {key: _with_fields(x) for key, x in output.items()}
    return type(output)(map(_with_fields, output)) if type(output) in (list, tuple) else output


def _refuse_in_torch_func(*_: Any, **__: Any) -> None:
    """At this error, `multigrad.vmap` falls back on a loop."""
    raise Unsupported.of("map", _NEEDS_LOOP)


@contextlib.contextmanager
def _seeded(seed: Tensor, device: torch.device) -> Iterator[None]:
    """Seeds the generators of the CPU and of the device, and then leaves them as they were."""
    number = int(np.random.SeedSequence(seed.tolist()).generate_state(1)[0])
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(number)
        if device.type != "cpu":
            # Each kind has these two functions, but not a list of its generators.
            engine = torch.get_device_module(device)
            stack.callback(engine.set_rng_state, engine.get_rng_state(device), device)
            engine.set_rng_state(torch.Generator(device).manual_seed(number).get_state(), device)
        yield
