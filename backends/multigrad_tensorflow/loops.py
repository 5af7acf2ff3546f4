"""Loops and checkpoints.

TensorFlow's own gradient of a loop serves for a first derivative. But XLA can't differentiate that again,
forward mode can't reach the rules inside it, and it keeps every step's values. In those cases the loop
becomes a rule, whose backward is another loop, which computes each step again. That goes on to any order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Plugin, Rule, Tensor, cut, mode
from tensorflow.python.eager.record import stop_recording

from multigrad_tensorflow.exports import exportable, under_xla
from multigrad_tensorflow.repeats import Repeatable, ask_to_repeat, can_repeat, is_repeated_already
from multigrad_tensorflow.rules import is_inexact

Body = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]
_as_written = tf.autograph.experimental.do_not_convert
_LABEL = "A multigrad loop"


class TensorFlowLoops(Plugin):
    @_as_written
    def scan(
        self, body: Body, carry: list[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if tf.executing_eagerly():
            return super().scan(body, carry, xs)
        with exportable("`multigrad.Recurrent` or `multigrad.scan`"):
            return _Loop(self, body, carry, list(xs)).run()

    @_as_written
    def while_loop(
        self, body: Callable[[list[Tensor]], list[Tensor]], carry: list[Tensor], max_steps: int
    ) -> list[Tensor]:
        if tf.executing_eagerly():
            return super().while_loop(body, carry, max_steps)

        def run() -> tuple[Tensor, list[Tensor]]:
            return tf.while_loop(
                lambda _, old: old[0],
                lambda count, old: (count + 1, _shaped_like(body(old), old)),
                (0, carry),
                maximum_iterations=max_steps,
            )

        with exportable("`multigrad.while_loop`"):
            steps = [tf.zeros((max_steps, 0))]
            loop = _Loop(self, lambda old, _: (body(old), []), carry, steps)
            if not loop.repeats_steps:
                return run()[1]
            with stop_recording():
                loop.count = run()[0]
            return loop.run()[0]

    @_as_written
    def checkpoint(
        self, function: Callable[[Sequence[Tensor]], list[Tensor]], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        ask_to_repeat()
        if not can_repeat() or is_repeated_already(inputs):
            return function(inputs)
        call, count = Repeatable(function, inputs), len(inputs)
        if not call.is_pure:
            return function(inputs)

        def forward(given: Sequence[Tensor]) -> list[Tensor]:
            with stop_recording():
                return call(given[:count])

        def backward(
            given: Sequence[Tensor], cotangents: Sequence[Tensor | None], _: object
        ) -> list[Tensor | None]:
            # Or else a graph would compute it again at once, or merge it with the first run.
            return call.gradients(_after(cotangents, given[:count]), cotangents)

        rule = Rule("checkpoint", "A multigrad checkpoint", forward, backward)
        return list(self.custom_vjp(rule, [*inputs, *call.closed]))


class _Loop:
    """A scan in a graph.

    Args:
        count: How many of the slices to take, if not all. The stacked results have zeros beyond that.
        specs: Those of a step's outputs, if it is the backward of another loop.

    Attributes:
        repeats_steps: Whether its gradient is to be its own.
    """

    def __init__(
        self,
        plugin: Plugin,
        body: Body,
        carry: list[Tensor],
        xs: list[Tensor],
        count: Tensor | None = None,
        is_reversed: bool = False,
        specs: Sequence[tf.TensorSpec] | None = None,
    ) -> None:
        self.plugin, self.carry, self.xs = plugin, carry, xs
        self.count, self.is_reversed, self.is_backward = count, is_reversed, specs is not None
        self.step = functools.partial(_flat_step, body, len(carry))
        is_due = self.is_backward or bool(mode().forward_mode_errors)
        if specs is None or can_repeat():
            self.call = Repeatable(self.step, [*carry, *map(_spec_of_slice, xs)])
            specs, is_due = self.call.specs[len(carry) :], is_due or self.call.asks_to_repeat
        self.specs = specs
        if is_due or under_xla():  # It has no gradient for a loop's own lists of values.
            ask_to_repeat()
        is_due = is_due or (under_xla() and mode().notes.get("is_nested", False))
        self.repeats_steps = is_due and can_repeat() and self.call.is_pure

    def run(self) -> tuple[list[Tensor], list[Tensor]]:
        size = len(self.carry)
        if not self.repeats_steps:
            return self._while(self.step, self.carry, self.xs, self.specs)

        def keeping_carry(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [*self.call(tensors), *tensors[:size]]

        def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
            carry, xs, _ = cut(inputs, size, len(self.xs))
            with stop_recording():
                last, stacks = self._while(keeping_carry, carry, xs, [*self.specs, *carry])
            return last + stacks

        def residuals(inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
            return [*inputs, *results[len(results) - size :]]

        rule = Rule("scan", _LABEL, forward, self._backward, residuals, count_saved=lambda: size)
        results = self.plugin.custom_vjp(rule, [*self.carry, *self.xs, *self.call.closed])
        last, ys, _ = cut(results, size, len(self.specs))
        return last, ys

    def _backward(
        self, residuals: Sequence[Tensor], cotangents: Sequence[Tensor | None], _: object
    ) -> list[Tensor | None]:
        """Goes back through the steps. Only a higher derivative has cotangents for the kept carries."""
        size = len(self.carry)
        first, xs, closed, carries = cut(residuals, size, len(self.xs), len(self.call.closed))
        of_last, *of_stacks = cut(cotangents, size, len(self.specs))
        is_float = list(map(is_inexact, [*first, *closed]))

        def step_back(totals: list[Tensor], slices: list[Tensor]) -> Any:
            point, given = cut(slices, size + len(xs))
            of_ys, of_old = _refilled(of_stacks, given)
            of_new, of_closed = cut(_spread(totals, is_float), size)
            gradients = self.call.gradients(point, of_new + of_ys)
            by_carry, by_x, by_closed = cut(gradients, size, len(xs))
            sums = map(_added, by_carry + by_closed, of_old + of_closed)
            return _given(list(sums)), _given(by_x)

        starts = zip([*first, *closed], [*of_last, *[None] * len(closed)], strict=True)
        totals = [tf.zeros_like(x) if dy is None else dy for x, dy in starts if is_inexact(x)]
        stacks = [*carries, *xs, *_given(of_stacks[0] + of_stacks[1])]
        specs = [_spec_of_slice(x) for x in xs if is_inexact(x)]
        loop = _Loop(
            self.plugin, step_back, totals, stacks, self.count, not self.is_reversed, specs
        )
        totals, by_xs = loop.run()
        by_carry, by_closed = cut(_spread(totals, is_float), size)
        return [*by_carry, *_spread(by_xs, list(map(is_inexact, xs))), *by_closed]

    def _while(
        self,
        step: Callable[[Sequence[Tensor]], list[Tensor]],
        carry: list[Tensor],
        xs: list[Tensor],
        specs: Sequence[Any],
    ) -> tuple[list[Tensor], list[Tensor]]:
        length = tf.shape(xs[0])[0] if xs[0].shape[0] is None else xs[0].shape[0]
        count = length if self.count is None else self.count
        if self.count is not None and not under_xla():  # Only XLA must know the size of a list.
            xs, length = [x[:count] for x in xs], count
        sources = [
            tf.TensorArray(x.dtype, length, element_shape=x.shape[1:]).unstack(x) for x in xs
        ]

        def advance(done: Tensor, old: list[Tensor], stacks: list[tf.TensorArray]) -> Any:
            index = count - 1 - done if self.is_reversed else done
            new, ys = cut(step([*old, *(source.read(index) for source in sources)]), len(old))
            stacks = [stack.write(index, y) for stack, y in zip(stacks, ys, strict=True)]
            return done + 1, _shaped_like(new, old), stacks

        empty = [tf.TensorArray(y.dtype, length, element_shape=y.shape) for y in specs]
        _, carry, stacks = tf.while_loop(
            lambda done, *_: done < count,
            advance,
            (0, carry, empty),
            # Steps that are computed again don't wait for each other, and would all hold memory.
            parallel_iterations=1 if self.is_backward else 10,
            maximum_iterations=length,
        )
        return carry, [_stacked(stack, xs[0].shape[0], length) for stack in stacks]


def _flat_step(body: Body, size: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    new, ys = body(*cut(tensors, size))
    return [*new, *ys]


def _spec_of_slice(x: Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(x.shape[1:], x.dtype)


def _shaped_like(new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    for value, earlier in zip(new, old, strict=True):
        value.set_shape(earlier.shape)
    return list(new)


def _stacked(array: tf.TensorArray, known_length: int | None, length: Any) -> Tensor:
    shape = array.element_shape
    if known_length is not None or shape.is_fully_defined():
        stack = array.stack()
    else:  # An empty list has no element to take the open sizes from.
        open_size = tf.where(length > 0, -1, 0)
        sizes = tf.stack([open_size if size is None else size for size in shape])
        stack = tf.raw_ops.TensorListStack(
            input_handle=array.flow, element_shape=sizes, element_dtype=array.dtype
        )
    stack.set_shape([known_length, *shape])
    return stack


def _after(earlier: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, which a graph may not use until the earlier ones exist."""
    if tf.executing_eagerly() or not tensors:
        return list(tensors)
    return tf.identity_n([*tensors, *_given(earlier)])[: len(tensors)]


def _given(values: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in values if x is not None]


def _spread(values: Sequence[Tensor], is_given: Sequence[bool]) -> list[Tensor | None]:
    """The inverse of `_given`."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in is_given]


def _refilled(groups: Sequence[Sequence[Any]], values: Sequence[Tensor]) -> list[list[Any]]:
    """The groups, with these values in place of those that are not `None`."""
    spread = _spread(values, [x is not None for group in groups for x in group])
    return cut(spread, *map(len, groups[:-1]))


def _added(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return a if b is None else a + b
