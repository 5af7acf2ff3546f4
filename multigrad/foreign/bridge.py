"""Runs a flat foreign function on the active backend. Its gradient is another such function."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.engine.guests import Flat, ForeignFunction, Guest
from multigrad.engine.host_calls import call_host, note_host_call
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import ResultSpec, Rule, Tensor
from multigrad.engine.rules import apply_to_each_row
from multigrad.engine.tensors import dtype_of, may_equal, with_shape


class Bridged(ForeignFunction):
    """A pure function whose results are known by shape. It can be differentiated to any order.

    Args:
        require_unchanged: Raises if the function no longer computes what it did.
    """

    def __init__(
        self, label: str, guest: Guest, function: Flat, require_unchanged: Callable[[], None]
    ) -> None:
        super().__init__(label, guest, function)
        self.require_unchanged = require_unchanged
        self.pullback = functools.cache(self._pullback)

    def compiled(self, *inputs: Tensor) -> list[Tensor]:
        note_host_call()  # However the plugin gets here, it is Python that may fail.
        return super().compiled(*inputs)

    def apply(self, inputs: Sequence[Tensor], results: Sequence[ResultSpec]) -> Sequence[Tensor]:
        forward = functools.partial(self._call, results)
        rule = Rule(self.label, self.label, forward, self._backward, is_costly=True)
        return apply_to_each_row(rule, inputs)

    def _call(self, results: Sequence[ResultSpec], inputs: Sequence[Tensor]) -> list[Tensor]:
        if (found := plugin().foreign_call(self, inputs, results)) is not None:
            return [self._fitted(y, spec) for y, spec in zip(found, results, strict=True)]

        def on_host(*arrays: np.ndarray) -> list[np.ndarray]:
            outputs = self.compiled(*map(self.guest.from_host, arrays))
            for y, spec in zip(outputs, results, strict=True):
                if not may_equal(tuple(y.shape), spec.shape):
                    raise ValueError(self._misfit(spec))
            # Copies, as a result may share memory with an input, or be the engine's own constant.
            return [
                np.array(self.guest.to_numpy(y), spec.dtype)
                for y, spec in zip(outputs, results, strict=True)
            ]

        return call_host(self.label, on_host, inputs, results)

    def _fitted(self, y: Tensor, spec: ResultSpec) -> Tensor:
        """Checks, when the graph runs, each size that looked fixed and that the bridge left open."""
        if len(y.shape) != len(spec.shape):
            raise ValueError(self._misfit(spec))
        if tuple(y.shape) == spec.shape:
            return y
        pairs = zip(ops.shape(y), spec.shape, strict=True)
        return with_shape(y, [real if n is None else n for real, n in pairs], self._misfit(spec))

    def _misfit(self, spec: ResultSpec) -> str:
        return (
            f"{self.label} gave an output of another shape than {spec.shape}, which was found on "
            "stand-ins for its inputs. Give the inputs' sizes in `keras.Input`, or pad the output to a "
            "fixed size."
        )

    def _backward(
        self,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        self.require_unchanged()
        used = tuple(index for index, dy in enumerate(cotangents) if dy is not None)
        varied = tuple(index for index, needed in enumerate(needs) if needed)
        if not (varied and used):
            return [None] * len(inputs)
        specs = [ResultSpec(tuple(inputs[i].shape), dtype_of(inputs[i])) for i in varied]
        pulled = self.pullback(varied, used).apply([*inputs, *(cotangents[i] for i in used)], specs)
        return nests.replaced([None] * len(inputs), varied, pulled)

    def _pullback(self, varied: tuple[int, ...], used: tuple[int, ...]) -> "Bridged":
        """Maps the inputs, then the used results' cotangents, to the varied inputs' gradients."""

        def pull(*values: Tensor) -> list[Tensor]:
            inputs, cotangents = values[: -len(used)], values[-len(used) :]

            def of_varied(*primals: Tensor) -> list[Tensor]:
                results = self.function(*nests.replaced(inputs, varied, primals))
                return [results[index] for index in used]

            return self.guest.pull_back(of_varied, [inputs[index] for index in varied], cotangents)

        return Bridged(self.label, self.guest, pull, self.require_unchanged)
