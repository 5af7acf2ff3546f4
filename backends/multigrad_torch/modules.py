"""A torch module as a pure function of its parameters, its buffers and a seed."""

import collections
import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import Tensor, Unfit, map_leaves, mode
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode

# A call swaps the module's tensors and seeds torch's one generator, and engines call from many threads.
_lock = threading.RLock()
_TORCH_S_OWN = frozenset(vars(torch.nn.Module()))
_HOOKS = _TORCH_S_OWN - {"_parameters", "_buffers", "_modules"}
_CONTAINERS = (dict, list, set, collections.deque)
_PLAIN = (int, float, str, np.generic, np.ndarray)


def _is_examining() -> bool:
    """Whether a run is only for learning what the code does."""
    return "is_examining" in mode().notes


class ModuleAdapter:
    def __init__(self, module: Any, to_numpy: Callable[[Tensor], np.ndarray]) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(
                f"TorchLayer takes a `torch.nn.Module`, or a function that makes one, not {module!r:.60}."
            )
        self.module, self.to_numpy = module, to_numpy
        self.edits_itself = False  # Whether a call was seen to leave something in the attributes.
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

    def trained_ids(self) -> dict[int, str]:
        """The name of each trained parameter, by an `id` that shows ties to other modules."""
        return {id(x): name for name, x in self.parameters.items() if x.requires_grad}

    @contextlib.contextmanager
    def attributes(self) -> Iterator[list[tuple[str, Any]]]:
        """A block in which no call is running. It gives the plain attributes and the code of each module."""
        with _lock:
            yield [
                (f"{prefix}.{name}", value)
                for prefix, each in self.module.named_modules(prefix="module")
                for name, value in (*vars(each).items(), ("__class__", type(each)))
                if name not in _TORCH_S_OWN
            ]

    def rates_in_use(self) -> tuple[bool, ...]:
        """Whether each float among the attributes, such as a dropout rate, is other than zero."""
        with _lock:
            spaces = map(vars, self.module.modules())
            return tuple(bool(x) for space in spaces for x in space.values() if type(x) is float)

    def entries(self) -> Iterator[tuple[str, np.ndarray, bool]]:
        """Each tensor's name, value and whether it is trained. A tied one comes once."""
        for name, x in (self.parameters | self.buffers).items():
            yield name, self.to_numpy(x), name in self.parameters and x.requires_grad

    def copy_with(self, values: Mapping[str, np.ndarray]) -> torch.nn.Module:
        with _lock:
            # torch can't copy a computed tensor, such as the weight that `weight_norm` leaves.
            computed = tensors_in(list(_attributes_of(self.module).values()))
            memo = {id(x): x.detach().clone() for x in computed if not x.is_leaf}
            module = copy.deepcopy(self.module, memo)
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
        device, is_mixed = next(iter([*tensors, *values.values()])).device, "16" in dtype
        values = {name: self._as_in_module(name, x) for name, x in values.items()}

        def run_once() -> tuple[Any, dict[str, Tensor]]:
            return self._run(values, tensors, call, is_frozen)

        with (
            _lock,
            self._in_mode(training, is_frozen),
            _seeded(seed, device),
            torch.autocast(device.type, getattr(torch, dtype))
            if is_mixed
            else contextlib.nullcontext(),
        ):
            if _is_examining():
                (output, moved), edits = _run_and_refuse_memory(self.module, run_once, tensors)
                self.edits_itself |= edits
            else:
                with _restoring(self.module) if self.edits_itself else contextlib.nullcontext():
                    output, moved = run_once()
        if is_mixed:
            output = map_leaves(
                lambda y: y.to(getattr(torch, dtype)) if y.is_floating_point() else y, output
            )
        return output, moved

    def _as_in_module(self, name: str, x: Tensor) -> Tensor:
        if name.endswith("num_batches_tracked") and _is_examining() and is_fake(x):
            # With `momentum=None`, batch normalization reads this count. No shape depends on it.
            return torch.zeros(x.shape, dtype=x.dtype)
        return x.to(self.fixed_dtypes[name]) if name in self.fixed_dtypes else x

    def _run(
        self, values: Mapping[str, Tensor], tensors: Sequence[Tensor], call: Any, is_frozen: bool
    ) -> tuple[Any, dict[str, Tensor]]:
        given = iter(tensors)
        # Copies, as a module may change its input or a buffer in place.
        args, kwargs = map_leaves(lambda leaf: next(given).clone() if leaf is ... else leaf, call)
        buffers = {name: values[name].detach().clone() for name in self.buffers}
        versions, state = {name: x._version for name, x in buffers.items()}, {**values, **buffers}
        output = torch.func.functional_call(self.module, state, tuple(args), kwargs)
        moved = {
            name: state[name].detach()
            for name, old in buffers.items()
            if not is_frozen
            and (state[name] is not old or old._version != versions[name] or self._may_move(name))
        }
        for name, x in moved.items():
            if x.shape != buffers[name].shape:
                raise ValueError(
                    f"The module resizes its buffer {name!r} to {tuple(x.shape)}, but a Keras variable "
                    "has a fixed shape. Give the buffer its full size from the start."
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
                if "running_mean" in dict(each.named_buffers(recurse=False)):
                    each.training = False
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)
            for each, was_training in modes:
                each.training = was_training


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


def tensors_in(nest: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(leaves.append, [*nest] if isinstance(nest, tuple) else nest)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def _restoring(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what a call leaves in the module's attributes, such as a cache or a normalized weight.

    Such a tensor may have no values, may borrow another engine's memory, or may hide a gradient.
    """
    spaces = [vars(each) for each in module.modules()]
    containers = [
        value
        for space in spaces
        for name, value in space.items()
        if name not in _HOOKS and isinstance(value, _CONTAINERS)
    ]
    saved = [(x, dict(x) if isinstance(x, dict) else list(x)) for x in (*spaces, *containers)]
    try:
        yield
    finally:
        for container, items in saved:
            if isinstance(container, dict):
                for key in container.keys() - items:
                    del container[key]
                container.update(items)
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)


def _attributes_of(module: torch.nn.Module) -> dict[str, Any]:
    """What `_restoring` restores, by path."""
    found: dict[str, Any] = {}
    for prefix, each in module.named_modules(prefix="module"):
        for name, value in vars(each).items():
            if name in _HOOKS:
                continue
            if isinstance(value, (tuple, *_CONTAINERS)):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found |= {f"{prefix}.{name}[{key!r}]": item for key, item in items}
            else:
                found[f"{prefix}.{name}"] = value
    return found


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def differ(a: Any, b: Any) -> bool:
        is_equal = isinstance(b, _PLAIN) and type(a) is type(b) and np.array_equal(a, b)
        return a is not b and not is_equal

    return [path for path in new if path not in old or differ(old[path], new[path])]


def _run_and_refuse_memory(
    module: torch.nn.Module, run: Callable[[], Any], data: Sequence[Tensor]
) -> tuple[Any, bool]:
    """Runs a module, and refuses it if its next call would depend on what this one left in it.

    `_restoring` would drop that state without a word. A cache of constants, or a value that is only kept
    to be looked at, does no harm. Returns the result, and whether the call left anything.
    """
    with _restoring(module):
        at_start = _attributes_of(module)
        with _Lineage(data) as first:
            result = run()
        between = _attributes_of(module)
        if not (left := _changed(at_start, between)):
            return result, False
        with _Lineage(data) as second:
            run()
        at_end = _attributes_of(module)
    again = _changed(between, at_end)
    read = [path for path in left if any(id(x) in second.read for x in tensors_in(between[path]))]
    faults = [
        # A tensor that is read and replaced, like a recurrent state.
        *(path for path in read if path in again),
        # A tensor that is read, and that an earlier call made from its data.
        *(path for path in read if any(id(x) in first.of_data for x in tensors_in(between[path]))),
        # A growing container, or a counter.
        *(path for path in again if path not in between or isinstance(at_end[path], _PLAIN)),
        # A flag that sends the second call another way.
        *(left if not read and first.operators != second.operators else ()),
    ]
    if faults:
        raise Unfit(
            f"keeps state in `{faults[0]}` from call to call, which its gradient would not see. Keep it "
            "in a buffer, made by `register_buffer` in `__init__`, or pass it in as an input."
        )
    return result, True


class _Lineage(TorchDispatchMode):
    """Notes a run's operators, the tensors that they read, and those that depend on the data, by `id`."""

    def __init__(self, data: Sequence[Tensor]) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self.read: dict[int, Tensor] = {}
        self.of_data = {id(x): x for x in data}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        read = {id(x): x for x in tensors_in([list(args), kwargs])}
        if operator.namespace != "prim" and name != "detach":  # torch adds those for its own ends.
            self.operators.append(operator)
        if operator.namespace != "prim":
            self.read |= read
        takes_only_the_form = name.startswith("new_") or name.endswith("_like")
        if not takes_only_the_form and not self.of_data.keys().isdisjoint(read):
            self.of_data |= {id(y): y for y in tensors_in(result)}
        return result
