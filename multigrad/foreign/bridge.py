"""Runs a flat foreign function on the active backend, and differentiates it by the guest's own pullback.

The forward runs once, and its pullback waits in a stash. Only a ticket passes through the backend, to the
backward. Each call in the user's code has a stash of its own, which its rule owns, so no pullback can be
taken for another's, or outlive the backend's own graph. If the pullback is gone, or the backend has
converted the code, a pure function runs again. Any other is refused.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.mode import mode
from multigrad.engine import stash
from multigrad.engine.guests import (
    Flat,
    ForeignFunction,
    Guest,
    GuestFunction,
    KeptPullback,
    Order,
    Unfit,
)
from multigrad.engine.host_calls import call_host, is_waiting, note_host_call, own_callers
from multigrad.engine.journal import once
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Gradients, ResultSpec, Rule, Tensor, Tensors
from multigrad.engine.rules import apply_to_each_row
from multigrad.engine.tensors import cast, dtype_of, is_differentiable, may_equal, with_shape
from multigrad.foreign.surroundings import Surroundings
from multigrad.variables.cells import Cell, holding

Orders = tuple[Order, ...]
Lend = Callable[[Any], Tensor]
_TICKET = ResultSpec((), "int32")


class Bridge:
    """What the calls of one kind share: the function and its derivatives, as the guest compiled them.

    Args:
        effect: What the function does that a second run would not repeat, if anything.
        surroundings: The Python values that it reads. `None` on its own backend.
    """

    def __init__(
        self,
        label: str,
        guest: Guest,
        function: Flat,
        effect: str | None,
        surroundings: Surroundings | None,
    ) -> None:
        self.label, self.guest, self.effect, self.surroundings = label, guest, effect, surroundings
        self.precision = (
            guest.full_precision if mode().is_full_precision else contextlib.nullcontext
        )

        @functools.cache
        def pure(orders: Orders) -> ForeignFunction:
            return ForeignFunction(
                label, guest, guest.derivative(function, orders) if orders else function
            )

        self.pure = pure
        self.compiled = functools.cache(lambda orders: guest.compile(pure(orders).function))
        self.keeping = functools.cache(functools.partial(guest.keeping, function))

    def apply(self, inputs: Tensors, results: Sequence[ResultSpec]) -> Tensors:
        has_gradient = [is_differentiable(dtype_of(x)) for x in inputs]
        call = once(self.label, lambda: _Call(self, has_gradient))  # It keeps the pullback.
        rule = Rule(
            self.label,
            self.label,
            functools.partial(call.forward, results),
            functools.partial(call.backward, ()),
            lambda inputs, results: [*inputs, results[-1]],
            is_costly=True,
            has_effects=bool(self.effect),
            on_gradient=call.expect_gradient,
        )
        return apply_to_each_row(rule, inputs)[:-1]

    def converted(
        self, orders: Orders, inputs: Tensors, results: Sequence[ResultSpec]
    ) -> Tensors | None:
        """The results as the backend's own operations, if it can convert the code."""
        if self.effect:
            return None
        with self.precision():
            found = plugin().foreign_call(self.pure(orders), inputs, results)
        return None if found is None else list(map(self._fitted, found, results))

    def called(
        self,
        function: GuestFunction,
        inputs: Tensors,
        results: Sequence[ResultSpec],
        *,
        has_effects: bool = False,
        borrows: bool = False,
    ) -> list[Tensor]:
        """The results of a call into the guest, from the backend's eager or compiled code.

        With `borrows`, the function is known to keep no input, and a callback need not copy any.
        """
        guest = self.guest

        def run(values: Sequence[Any], lend: Lend) -> list[Any]:
            if self.surroundings is not None:
                note_host_call()  # However the plugin gets here, it is Python that may fail.
            try:
                with self.precision():
                    return function(values, lend)
            except Unfit as error:
                raise RefusedValue.of("closure", f"{self.label} {error}") from None

        def as_array(y: Any, spec: ResultSpec) -> np.ndarray:
            return np.asarray(
                y if isinstance(y, np.ndarray) else guest.to_numpy(y), spec.dtype, "C"
            )

        def on_host(*arrays: np.ndarray) -> list[np.ndarray]:
            with guest.borrowing() if borrows else contextlib.nullcontext(guest.from_host) as lend:
                return list(map(as_array, run(arrays, lend), results))

        found = plugin().shared_call(self.label, guest, run, inputs, results)
        return list(found or call_host(self.label, on_host, inputs, results, has_effects))

    def require_fit(self, outputs: Tensors, results: Sequence[ResultSpec]) -> None:
        """Checks the outputs' shapes against the traced ones. On the code's own backend there are none."""
        for y, spec in zip(outputs, results, strict=False):
            if not may_equal(tuple(y.shape), spec.shape):
                raise ValueError(self._misfit(spec))

    def _fitted(self, y: Tensor, spec: ResultSpec) -> Tensor:
        """Checks, when the graph runs, each size that looked fixed and that the converter left open."""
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
            "fixed size. After changing a value that the code reads, `compile` again."
        )


class _Call:
    """One call in the user's code. In a compiled program it runs many times, and each run has a ticket.

    The rule of each derivative takes the inputs, the cotangents of all its orders, and last the ticket.
    """

    def __init__(self, bridge: Bridge, has_gradient: Sequence[bool]) -> None:
        self.bridge, self.has_gradient, self.input_count = bridge, has_gradient, len(has_gradient)
        self.stash, self.has_kept, self.is_eager = stash.Stash(), False, False
        self.expected: set[int] = set()  # The inputs by which the engine may differentiate.
        self.unexpected: frozenset[int] = frozenset()  # If it named none, those by which it does.
        # The first run under a remat is never pulled back, and would hold what the remat is to save.
        self.may_keep = not plugin().repeats("pullback", [])
        owners = (x for x in reversed(own_callers()) if isinstance(x, stash.StashOwner))
        self.step = next(owners, None)
        self.pinned: list[tuple[Cell, Any]] | None = None  # Known from the first run on.

    def expect_gradient(self, needs: Sequence[bool]) -> None:
        if self.may_keep:
            self.expected.update(i for i, flag in enumerate(self.has_gradient) if flag and needs[i])

    def forward(self, results: Sequence[ResultSpec], inputs: Tensors) -> list[Tensor]:
        bridge = self.bridge
        if (found := bridge.converted((), inputs, results)) is not None:
            return [*found, cast(stash.NOTHING, _TICKET.dtype)]
        run = functools.partial(self._run, frozenset(self.expected), results)
        has_effects, specs = bool(bridge.effect), [*results, _TICKET]
        borrows = not (self.expected or has_effects)
        outputs = bridge.called(run, inputs, specs, has_effects=has_effects, borrows=borrows)
        self.is_eager = self.pinned is not None  # It has run already.
        return outputs

    def _run(
        self,
        expected: frozenset[int],
        results: Sequence[ResultSpec],
        values: Sequence[Any],
        lend: Lend,
    ) -> list[Any]:
        bridge, ticket = self.bridge, stash.NOTHING
        with self._in_surroundings():
            if varied := expected | self.unexpected:
                self.stash.drop_used()  # First, or the peak would be twice as high.
                outputs, pullback = bridge.keeping(tuple(sorted(varied)))(*map(lend, values))
                ticket = self._keep(pullback)
            else:
                outputs = bridge.compiled(())(*map(lend, values))
        bridge.require_fit(outputs, results)
        return [*outputs, np.array(ticket, _TICKET.dtype)]

    def _keep(self, pullback: KeptPullback) -> int:
        self.has_kept = True
        if self.step is None or not is_waiting(self.step):
            return self.stash.put(pullback)
        self.step.stashes.append(weakref.ref(self.stash))
        return self.stash.put(pullback, is_bounded=False)

    @contextlib.contextmanager
    def _in_surroundings(self) -> Iterator[None]:
        """A block in which the code sees the Python values that it saw when it was traced.

        A compiled call runs only after the function around it has been traced to the end. If that function
        went on to change a value, as by switching an adapter back on, the call gets the earlier one. Other
        values are read anew in each run.
        """
        guest, surroundings = self.bridge.guest, self.bridge.surroundings
        if self.pinned is None:
            self.pinned = surroundings.as_traced() if surroundings and guest.runs_python else []
        with guest.lock, holding(self.pinned):
            if surroundings is None or not self.bridge.effect:
                yield
                return
            surroundings.changed()
            yield
            surroundings.take_changes_as_own()

    def backward(
        self, orders: Orders, residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        *inputs, ticket = residuals
        used = tuple(index for index, dy in enumerate(cotangents) if dy is not None)
        varied = tuple(
            i for i, x in enumerate(inputs) if needs[i] and is_differentiable(dtype_of(x))
        )
        if not (varied and used):
            return [None] * len(needs)
        bridge = self.bridge
        is_pinned_later = bridge.guest.runs_python and not self.is_eager
        if bridge.surroundings and (orders or not self.has_kept) and not is_pinned_later:
            bridge.surroundings.require_unchanged()
        if bridge.effect and not self.expected:  # A graph is being differentiated from outside.
            self.unexpected |= {index for index in varied if index < self.input_count}
        orders = (*orders, Order(varied, used))
        specs = [ResultSpec(tuple(inputs[i].shape), dtype_of(inputs[i])) for i in varied]
        label, pull = self.bridge.label, functools.partial(self._pull, orders, specs)
        rule = Rule(label, label, pull, functools.partial(self.backward, orders), is_costly=True)
        gradients = apply_to_each_row(rule, [*inputs, *(cotangents[i] for i in used), ticket])
        return nests.replaced([None] * len(needs), varied, gradients)

    def _pull(self, orders: Orders, results: Sequence[ResultSpec], inputs: Tensors) -> list[Tensor]:
        if (found := self.bridge.converted(orders, inputs[:-1], results)) is not None:
            return list(found)
        return self.bridge.called(functools.partial(self._run_pull, orders), inputs, results)

    def _run_pull(self, orders: Orders, values: Sequence[Any], lend: Lend) -> list[Any]:
        with self._in_surroundings():
            return self._gradients(orders, values, lend)

    def _gradients(self, orders: Orders, values: Sequence[Any], lend: Lend) -> list[Any]:
        bridge, pullback = self.bridge, self.stash.get(int(values[-1]))
        cotangents = list(map(lend, values[self.input_count : -1]))
        if pullback is not None and (gradients := pullback(orders, cotangents)) is not None:
            return gradients
        if bridge.effect:
            reason = (
                "its pullback is gone. Outside `fit`, a call in a compiled loop keeps only its last 16. "
                "Make fewer calls for one gradient, or don't compile them"
                if pullback is None
                else "its pullback does not give this derivative. Take a first derivative"
            )
            raise Unsupported.of(
                "derivative",
                f"{bridge.label} {bridge.effect}, so it can't be run again, and {reason}. Or pass random "
                "numbers and state in as inputs.",
            )
        return bridge.compiled(orders)(*map(lend, values[: self.input_count]), *cotangents)
