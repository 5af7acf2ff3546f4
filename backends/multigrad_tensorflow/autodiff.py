"""Compiles a rule to `tf.custom_gradient`, and differentiates by a `tf.GradientTape`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from multigrad.extend import Plugin, Pullback, Rule, Tensor

# Only private functions tell whether a tape tracks a tensor, and pause all tapes.
from tensorflow.python.eager.record import should_record_backprop, stop_recording

from multigrad_tensorflow.gaps import (
    ESCAPES,
    inlining_functions,
    with_missing_gradients,
    without_remat,
)
from multigrad_tensorflow.maps import vectorized
from multigrad_tensorflow.rules import is_inexact, untracked, with_rule

_tapes: dict[int, tf.GradientTape] = {}  # Of each running `vjp`, by the `id`s of its arguments.


class TensorFlowAutodiff(Plugin):
    escapes = ESCAPES
    differentiates_complex = True

    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        results = rule.forward(untracked(inputs))
        if should_record_backprop(results):
            raise rule.closure_error()
        return with_rule(rule, inputs, results)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        # A copy is a node of its own, so uses of the same tensor by closure don't count.
        inputs = [tf.identity(x) for x in primals]
        tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with tape, without_remat(), with_missing_gradients(), _known_by_its_inputs(tape, inputs):
            tape.watch(inputs)
            # A tape seeds each tensor once, even if it is returned twice.
            outputs = [tf.identity(y) for y in function(*inputs)]

        def pull(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
            seeds = zip(outputs, cotangents, strict=True)
            pairs = [(y, dy) for y, dy in seeds if dy is not None and is_inexact(y)]
            gradients = [None] * len(inputs)
            if pairs and inputs:
                ys, dys = map(list, zip(*pairs, strict=True))
                with with_missing_gradients():
                    gradients = tape.gradient(ys, inputs, dys)
            return [
                tf.zeros_like(x) if dx is None else tf.ensure_shape(self.as_tensor(dx), x.shape)
                for x, dx in zip(inputs, gradients, strict=True)
            ]

        return outputs, pull

    def depends_on(self, tensor: Tensor, primals: Sequence[Tensor]) -> bool:
        if not primals or not should_record_backprop([tensor]):
            return False
        try:  # A tape tells which of its sources a tensor depends on in no other way.
            with stop_recording():
                gradients = _tapes[id(primals[0])].gradient(tensor, list(primals))
        except NotImplementedError:  # It met an op without a backward, on the way to one of them.
            return True
        return any(each is not None for each in gradients)

    def expects_gradient(self, tensor: Tensor) -> bool:
        return tf.executing_eagerly() or should_record_backprop([tensor])

    def map_rows(
        self, function: Callable[[Tensor], list[Tensor]], rows: Tensor
    ) -> Sequence[Tensor]:
        if tf.executing_eagerly():
            return super().map_rows(function, rows)
        dtypes = [y.dtype for y in function(rows[0])]  # The graph prunes this call.
        return tf.map_fn(function, rows, fn_output_signature=dtypes)

    def vmap(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        at_once: int | None = None,
    ) -> Sequence[Tensor]:
        results = vectorized(function, inputs, at_once)
        return super().vmap(function, inputs) if results is None else results

    for_forward_mode = staticmethod(inlining_functions)

    def traces_backward_early(self) -> bool:
        """Under a tape, a graph's loops and branches get their gradients as soon as they are made."""
        return not tf.executing_eagerly()


@contextlib.contextmanager
def _known_by_its_inputs(tape: tf.GradientTape, inputs: Sequence[Tensor]) -> Iterator[None]:
    _tapes.update(dict.fromkeys(map(id, inputs), tape))
    try:
        yield
    finally:
        for x in inputs:
            del _tapes[id(x)]
