"""Runs torch code on tensors that have no values, to learn its shapes and effects."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from multigrad.extend import (
    ChangedInput,
    Flat,
    ResultSpec,
    Tensor,
    Traits,
    Unfit,
    call_stack,
    map_leaves,
    mode,
    noting,
)

# Tensors that have shapes and no values, and a view of each operator. Neither has a public name.
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from multigrad_torch.graphs import leaves_behind
from multigrad_torch.programs import is_inexact, memory_of

_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)
_STRICTER_WITHOUT_VALUES = (
    "aten::_grouped_mm",
)  # There, it takes only the dtypes of a GPU's kernel.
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


def trace(function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
    fake_mode = _ShapesOnly(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with fake_mode:
        fakes = widened([torch.empty(x.shape, dtype=getattr(torch, x.dtype)) for x in inputs])
        # Code may put a hook on a result. These are no leaves, so that an edit gets as far as the tracer.
        fakes = [x.requires_grad_().clone() if is_inexact(x) else x for x in fakes]
    memories = list(map(memory_of, fakes))
    with _undoing_reseeds(), Tracer(memories, fake_mode) as tracer, noting(tracer=tracer):
        outputs = function(*fakes)
    for index, x in enumerate(fakes):
        if memory_of(x) != memories[index]:  # No operator shows `x.data = y`.
            raise ChangedInput(index)
    if any(
        x.requires_grad and tracer.is_closed_over(x) for x in (*leaves_behind(outputs), *outputs)
    ):
        raise Unfit.closure("a trainable parameter")
    if not all(isinstance(size, int) for y in outputs for size in y.shape):
        raise Unfit.size_from_data()
    results = [ResultSpec(tuple(y.shape), str(y.dtype).removeprefix("torch.")) for y in outputs]
    return Traits(results, tracer.draws, tracer.effect)


def running_tracer() -> "Tracer | None":
    return mode().notes.get("tracer")


def needs_values(error: Exception) -> bool:
    return isinstance(error, _NEED_VALUES) or any(text in str(error) for text in _NEED_MEMORY)


def widened(inputs: Sequence[Tensor]) -> list[Tensor]:
    """torch indexes with int64, which JAX and Keras narrow."""
    return [x.long() if x.dtype == torch.int32 else x for x in inputs]


def tensors_in(nest: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(leaves.append, [*nest] if isinstance(nest, tuple) else nest)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


class Tracer(TorchDispatchMode):
    """Notes draws and edits in place, and keeps them from reaching anything that outlives the trace.

    An operator runs without values if it depends on an input. Constants and their draws are really
    computed, so the code may read them, and a cache that it fills is valid afterwards.

    Attributes:
        draws: Whether the code has drawn from torch's default generator.
        written: The memory that it has edited in place.
    """

    def __init__(self, inputs: Sequence[int], fake_mode: Any) -> None:
        super().__init__()
        self.draws, self.written = False, set[int]()
        self.effect: str | None = None
        self._fake_mode, self._inputs = fake_mode, {memory: i for i, memory in enumerate(inputs)}
        self._generators: dict[int, Tensor] = {}  # Their states, as the trace sees them.
        self._made: set[int] = set()  # The memory that the code has allocated.
        self._valueless: set[int] = set()  # Real memory that has missed a write.

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, parameters = kwargs or {}, operator._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        read = tensors_in(given)
        written = tensors_in(
            [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        )
        # No schema says that batch normalization moves its statistics.
        if (
            "running_mean" in given
            and given.get("training", True)
            and "backward" not in operator.name()
        ):
            written += tensors_in([given["running_mean"], given["running_var"]])
        lasting, generator = self._note_writes(written), self._note_draw(operator, given)
        valueless = [self._has_no_values(x) for x in read]
        if not (lasting or any(valueless)):
            with self._drawing_apart(generator) if generator else contextlib.nullcontext():
                result = operator(*args, **kwargs)
        elif operator in _READS and (answer := _assumed_answer()) is not None:
            return answer
        else:
            result = self._without_values(operator, args, kwargs, lasting)
            self._valueless.update(map(memory_of, written))
        new = set(map(memory_of, tensors_in(result)))
        if operator is not torch.ops.aten.lift_fresh.default:  # That is how `torch.tensor` shows.
            new.difference_update(map(memory_of, read))
        self._made |= new
        self._valueless -= new  # Freed memory may come back under the same number.
        self.written -= new
        return result

    def is_closed_over(self, x: Tensor) -> bool:
        return not is_fake(x) and memory_of(x) not in self._made

    def _note_writes(self, written: Sequence[Tensor]) -> list[Tensor]:
        """Notes the edited tensors, and returns those that outlive the trace."""
        for memory in map(memory_of, written):
            if memory in self._inputs:
                raise ChangedInput(self._inputs[memory])
            self.written.add(memory)
        if lasting := list(filter(self.is_closed_over, written)):
            self.effect = "changes a tensor that it was not given"
        return lasting

    def _note_draw(self, operator: Any, given: Mapping[str, Any]) -> torch.Generator | None:
        """Notes an operator that draws, and returns its generator."""
        if not _draws(operator, given):
            return None
        generator = given.get("generator") or torch.default_generator
        if generator._cdata == torch.default_generator._cdata:
            self.draws = True
        else:
            self.effect = "draws random numbers from a generator of its own"
        return generator

    @contextlib.contextmanager
    def _drawing_apart(self, generator: torch.Generator) -> Iterator[None]:
        """A block that draws on from where the trace's last draw ended, and leaves the generator alone."""
        state = generator.get_state()
        generator.set_state(self._generators.get(generator._cdata, state))
        try:
            yield
        finally:
            self._generators[generator._cdata] = generator.get_state()
            generator.set_state(state)

    def _without_values(
        self, operator: Any, args: Any, kwargs: Any, lasting: Sequence[Tensor]
    ) -> Any:
        # The fake mode would really edit a real tensor, so it gets stand-ins for those that last.
        with self._fake_mode:
            stand_ins = {id(x): torch.empty(x.shape, dtype=x.dtype) for x in lasting}
        originals = {id(stand_ins[id(x)]): x for x in lasting}
        if lasting:
            args, kwargs = map_leaves(lambda x: stand_ins.get(id(x), x), [args, kwargs])
        if operator.name() in _STRICTER_WITHOUT_VALUES:
            return self._fake_mode.from_tensor(
                operator(*map_leaves(_zeros_like, args), **map_leaves(_zeros_like, kwargs))
            )
        with self._fake_mode:
            result = operator(*args, **kwargs)
        return map_leaves(lambda y: originals.get(id(y), y), result) if lasting else result

    def _has_no_values(self, x: Tensor) -> bool:
        if getattr(x, "fake_mode", self._fake_mode) is not self._fake_mode:
            raise Unfit(
                "keeps a tensor where multigrad can't take it back after tracing. Keep it in a module's "
                "buffer or attribute, and use `multigrad.TorchLayer`."
            )
        return is_fake(x) or memory_of(x) in self._valueless


def _zeros_like(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_()


@contextlib.contextmanager
def _undoing_reseeds() -> Iterator[None]:
    """A block that undoes a reseeding of torch's generator, but keeps the draws of other threads."""
    generator, before = torch.default_generator, torch.get_rng_state()
    try:
        yield
    finally:
        reseeded = torch.Generator().manual_seed(generator.initial_seed())
        if torch.equal(generator.get_state(), reseeded.get_state()):
            generator.set_state(before)


def _assumed_answer() -> bool | None:
    """Returns a safe value for a tensor that torch reads where no shape depends on it, or else `None`."""
    for frame in call_stack():
        if frame.f_code.co_name == "_detect_is_causal_mask":  # It chooses between two kernels.
            return False
        if frame.f_globals.get("__name__") == "torch.distributions.distribution":
            return True if frame.f_code.co_name in ("__init__", "_validate_sample") else None
    return None


def _draws(operator: Any, given: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    # Attention, recurrent and `rrelu` kernels carry that tag even when they are switched off.
    switches = [x for x in operator._schema.arguments if x.name.startswith(("dropout", "train"))]
    return all(given.get(x.name, x.default_value) not in (0, False) for x in switches)
