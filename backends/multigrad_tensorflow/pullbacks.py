"""The derivatives of TensorFlow code, as a guest."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Flat, KeptPullback, Order, Tensor, replaced

from multigrad_tensorflow.custom_gradients import checking_transposes
from multigrad_tensorflow.gaps import with_missing_gradients
from multigrad_tensorflow.images import with_differentiable_images


class _Taped:
    """One run of a function under a tape."""

    def __init__(self, function: Flat, inputs: Sequence[Tensor], varied: Sequence[int]) -> None:
        self.inputs = replaced(inputs, varied, [tf.identity(inputs[index]) for index in varied])
        self.tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with _repaired(), self.tape:
            self.tape.watch([self.inputs[index] for index in varied])
            self.outputs = list(map(tf.identity, function(*self.inputs)))

    def pull(self, order: Order, *cotangents: Tensor) -> list[Tensor]:
        ys, xs = [self.outputs[i] for i in order.used], [self.inputs[i] for i in order.varied]
        with _repaired():
            return list(
                map(tf.convert_to_tensor, self.tape.gradient(ys, xs, list(cotangents), "zero"))
            )


@contextlib.contextmanager
def _repaired() -> Iterator[None]:
    with with_missing_gradients(), with_differentiable_images(), checking_transposes():
        yield


def differentiated(function: Flat, order: Order) -> Flat:
    count = len(order.used)
    return lambda *xs: _Taped(function, xs[:-count], order.varied).pull(order, *xs[-count:])


class SplitGraph:
    """A forward graph that also returns the tensors which its backward graphs capture.

    An eager tape around a `tf.function` would keep those too. But it could be used only once, or else
    would pull zeros back through each of them.
    """

    def __init__(
        self, function: Flat, varied: tuple[int, ...], specs: Sequence[tf.TensorSpec]
    ) -> None:
        self.varied, self._lock = set(varied), threading.Lock()
        self._backwards: dict[Order, Any] = {}

        def forward(*inputs: Tensor) -> list[Tensor]:
            self._taped = _Taped(function, inputs, varied)
            outputs = self._taped.outputs
            used = tuple(
                i for i, y in enumerate(outputs) if y.dtype.is_floating or y.dtype.is_complex
            )
            captured = self._backward(Order(varied, used)).captured_inputs if used else []
            self._kept = list(filter(tf.is_symbolic_tensor, captured))
            return [*outputs, *self._kept]

        self._forward = tf.function(forward, autograph=False).get_concrete_function(*specs)

    def __call__(self, *inputs: Tensor) -> tuple[list[Tensor], KeptPullback]:
        # The public call spends longer on its signature than a small graph takes to run.
        results = self._forward._call_flat(list(inputs), self._forward.captured_inputs)
        count = len(self._taped.outputs)
        kept = dict(zip(map(id, self._kept), results[count:], strict=True))
        return results[:count], functools.partial(self._pull, kept)

    def _backward(self, order: Order) -> Any:
        with self._lock:
            if order not in self._backwards:
                specs = [
                    tf.TensorSpec.from_tensor(self._taped.outputs[i], f"dy_{i}") for i in order.used
                ]
                pull = tf.function(functools.partial(self._taped.pull, order), autograph=False)
                self._backwards[order] = pull.get_concrete_function(*specs)
        return self._backwards[order]

    def _pull(
        self, kept: dict[int, Tensor], orders: tuple[Order, ...], cotangents: Sequence[Tensor]
    ) -> list[Tensor] | None:
        if len(orders) > 1 or not self.varied.issuperset(orders[0].varied):
            return None
        backward = self._backward(orders[0])
        captured = [kept.get(id(x), x) for x in backward.captured_inputs]
        if any(map(tf.is_symbolic_tensor, captured)):
            return None
        # No public call takes other captures.
        return backward._call_flat(list(cotangents), captured)
