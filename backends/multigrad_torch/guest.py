"""torch as the author of foreign code."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import (
    Flat,
    Guest,
    ResultSpec,
    Tensor,
    Traits,
    Unfit,
    call_stack,
    noting,
)

# Tensors that have shapes and no values, and a view of each operator. Neither has a public name.
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from multigrad_torch import fused
from multigrad_torch.custom_gradients import checking_transposes
from multigrad_torch.modules import ModuleAdapter, tensors_in
from multigrad_torch.programs import memory_of

_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)
_NEED_VALUES = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
# These come as plain errors, which only their text tells from a fault in the code.
_NEED_MEMORY = (
    "numpy() is not supported",
    "data pointer",
    "data is not allocated",
    "got FakeTensor",
)


class _ShapesOnly(fake_tensor.FakeTensorMode):
    # Otherwise a CUDA build that finds no GPU registers a stand-in for one, which belongs to the
    # tracing thread. Once that thread has ended, the next trace crashes the process.
    avoid_device_init = False


class TorchGuest(Guest):
    name = "torch"

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def trace(self, function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
        mode = _ShapesOnly(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        with mode:
            fakes = _widened([torch.empty(x.shape, dtype=getattr(torch, x.dtype)) for x in inputs])
        outputs, traits = _examine(function, fakes, mode)
        if not all(isinstance(size, int) for y in outputs for size in y.shape):
            raise Unfit.size_from_data()
        results = [ResultSpec(tuple(y.shape), str(y.dtype).removeprefix("torch.")) for y in outputs]
        return traits._replace(results=results)

    def needs_values(self, error: Exception) -> bool:
        return isinstance(error, _NEED_VALUES) or any(text in str(error) for text in _NEED_MEMORY)

    def plain_copies(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if is_traced or any(fake_tensor.is_fake(x) or x.is_meta for x in inputs):
            return None
        return [x.detach().clone() for x in _widened(inputs)]

    def watch(self, function: Flat, inputs: Sequence[Tensor]) -> Traits:
        return _examine(function, inputs, None)[1]

    def pull_back(
        self, function: Flat, primals: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor]:
        is_nested = torch.is_grad_enabled()
        # The backwards of the fused attention kernels have no derivative.
        with (
            torch.enable_grad(),
            checking_transposes(),
            sdpa_kernel(SDPBackend.MATH) if is_nested else contextlib.nullcontext(),
        ):
            inputs = [
                x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in primals
            ]
            seeds = [
                pair
                for pair in zip(function(*inputs), cotangents, strict=True)
                if pair[0].requires_grad
            ]
            if not seeds:
                return list(map(torch.zeros_like, primals))
            ys, dys = [y for y, _ in seeds], [dy for _, dy in seeds]
            gradients = fused.grad(ys, inputs, dys, create_graph=is_nested, materialize_grads=True)
        return [dx.to_dense() for dx in gradients]

    def compile(self, function: Flat) -> Flat:
        def run(*inputs: Tensor) -> list[Tensor]:
            with torch.no_grad():
                return function(*_widened(inputs))

        return run

    def from_host(self, value: Any) -> Tensor:
        if value.dtype.name == "bfloat16":  # torch doesn't know NumPy's.
            return self.from_host(value.view(np.int16)).view(torch.bfloat16)
        # `from_numpy` warns of a read-only array. The code is known not to write to it.
        return torch.from_dlpack(np.require(value, requirements=["C", "A"]))

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    def run_at_home(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        return function(*_widened(inputs))

    def adapt_module(self, module: Any) -> Any:
        return ModuleAdapter(module, self.to_numpy)


def _widened(inputs: Sequence[Tensor]) -> list[Tensor]:
    """torch indexes with int64, which JAX and Keras narrow."""
    return [x.long() if x.dtype == torch.int32 else x for x in inputs]


def _examine(
    function: Flat, inputs: Sequence[Tensor], fake_mode: Any
) -> tuple[list[Tensor], Traits]:
    with noting(is_examining=True), _Examiner(inputs, fake_mode) as examiner:
        outputs = function(*inputs)
    if any(y.requires_grad for y in outputs):
        raise Unfit.closure("a trainable parameter")
    return outputs, Traits([], examiner.draws, examiner.changed_input)


class _Examiner(TorchDispatchMode):
    """Notes draws and edits in place.

    With a fake mode, an operator runs without values if it draws, or depends on an input. Constants are
    really computed, so the code may read them, and a cache that it fills is valid afterwards.
    """

    def __init__(self, inputs: Sequence[Tensor], fake_mode: Any) -> None:
        super().__init__()
        self.fake_mode, self.draws = fake_mode, False
        self.changed_input: int | None = None
        self._inputs = {memory_of(x): index for index, x in enumerate(inputs)}
        self._made: set[int] = set()  # The memory that the code has allocated.
        self._valueless: set[int] = set()  # Real memory to which it has written a fake tensor.

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, parameters = kwargs or {}, operator._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        read = tensors_in(given)
        written = tensors_in(
            [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        )
        for x in written:
            self._note_write(x)
        self.draws |= (draws := _draws(operator, given))
        valueless = [self._has_no_values(x) for x in read] if self.fake_mode else []
        is_fake = self.fake_mode is not None and (any(valueless) or draws)
        if is_fake and operator in _READS and _is_testing_a_mask():
            return False
        with self.fake_mode if is_fake else contextlib.nullcontext():
            result = operator(*args, **kwargs)
        if is_fake:
            self._valueless.update(map(memory_of, written))
        new = set(map(memory_of, tensors_in(result)))
        if operator is not torch.ops.aten.lift_fresh.default:  # That is how `torch.tensor` shows.
            new.difference_update(map(memory_of, read))
        self._made |= new
        self._valueless -= new  # Freed memory may come back under the same number.
        return result

    def _note_write(self, x: Tensor) -> None:
        if (memory := memory_of(x)) in self._inputs:
            self.changed_input = self._inputs[memory]
        elif memory not in self._made and not fake_tensor.is_fake(x):
            raise Unfit(
                "changes a tensor that it was not given, but it must be pure, as its gradient runs it "
                "again. Keep state in a module's buffer, and use `multigrad.TorchLayer`."
            )

    def _has_no_values(self, x: Tensor) -> bool:
        if getattr(x, "fake_mode", self.fake_mode) is not self.fake_mode:
            raise Unfit(
                "keeps a tensor from one call for the next, but it must be pure, as its gradient runs "
                "it again. Keep state in a module's buffer, and use `multigrad.TorchLayer`."
            )
        return fake_tensor.is_fake(x) or memory_of(x) in self._valueless


def _is_testing_a_mask() -> bool:
    """A transformer reads its mask only to choose between kernels that give the same shapes."""
    return any(frame.f_code.co_name == "_detect_is_causal_mask" for frame in call_stack())


def _draws(operator: Any, given: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    # Attention and recurrent kernels carry that tag even without dropout.
    rates = [each.name for each in operator._schema.arguments if each.name.startswith("dropout")]
    return not rates or any(given.get(name) for name in rates)
