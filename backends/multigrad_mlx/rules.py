"""Compiles a rule to `mx.custom_function`.

The forward runs first, on inputs whose gradient is stopped. A custom function then only joins its results
to the inputs, so that no transform ever runs the forward again, or sees its own slope.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import mlx.core as mx
from keras_mlx.src.ops.core import UnboundedLoopError
from multigrad.extend import Refusal, Rule, is_building, mapped, mode

from multigrad_mlx.graphs import are_differentiated, is_computed_from
from multigrad_mlx.replicas import backward_on_share
from multigrad_mlx.traces import in_transform, needs_values, open_traces

Arrays = Sequence[mx.array]
Function = Callable[..., Any]
_call = mx.custom_function.__call__


def custom_vjp(rule: Rule, inputs: Arrays) -> Arrays:
    if not in_transform():  # No later derivative can reach these arrays.
        return list(map(copy.copy, rule.forward(list(map(copy.copy, inputs)))))
    if rule.on_gradient and not is_building():
        rule.on_gradient(are_differentiated(inputs))
    results = _naming_loops(rule, rule.forward, list(map(mx.stop_gradient, inputs)))
    if mode().notes.get("is_recording"):  # MLX can't list a custom function's operations.
        return list(map(mx.stop_gradient, results))
    joint = _Joint(rule)
    if rule.first_call or not joint.is_compiled:
        results = [_refusing_closures(rule, y) for y in results]
    return joint.join(inputs, results)


def custom(
    forward: Function, vjp: Function, jvp: Function | None = None, vmap: Function | None = None
) -> Function:
    """An `mx.custom_function`, whose calls no hook sees."""
    function = mx.custom_function(forward)
    function.vjp(vjp)
    if jvp and vmap:
        function.jvp(jvp)
        function.vmap(vmap)
    return functools.partial(_call, function)


def is_inexact(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.inexact)


def computed_after(arrays: Arrays, earlier: Arrays) -> list[mx.array]:
    """Returns the same values, which MLX will compute only after the `earlier` arrays."""
    stopped = list(map(mx.stop_gradient, earlier))
    return [mx.depends(x, stopped) for x in arrays]


class _Joint:
    """One call of a rule in the graph.

    MLX gives a custom backward zeros for an unused result, and doesn't say which gradients it wants. But
    it calls only the backwards that lie on a path. So each result passes through a tap, which also takes a
    tap on each input. The taps' backwards run first, and note which of them were reached.
    """

    def __init__(self, rule: Rule) -> None:
        # Compiled, each further node would cost time in every step, and a needless gradient costs none.
        self.rule, self.is_compiled = rule, "compile" in open_traces()
        self.used: set[int] = set()
        self.needed: set[int] = set()

    def join(self, inputs: Arrays, results: Arrays) -> list[mx.array]:
        joined = custom(
            lambda _, results: results, self._backward, self._refuse_forward_mode, self._join_rows
        )
        return self._tapped(inputs, joined(list(inputs), list(results)))

    def _tapped(self, inputs: Arrays, results: Arrays) -> list[mx.array]:
        varied = [index for index, x in enumerate(inputs) if is_inexact(x) and not self.is_compiled]
        sensors = [_tap(self.needed.add, i, inputs[i]) for i in varied if len(varied) > 1]
        if len(results) == 1 and not sensors and is_inexact(results[0]):
            return list(results)
        # MLX would seek a gradient even by an integer, if it comes out of one node with floats.
        return [
            _tap(self.used.add, index, y, *sensors) if is_inexact(y) else mx.stop_gradient(y)
            for index, y in enumerate(results)
        ]

    def _backward(self, primals: Any, cotangents: Arrays, results: Arrays) -> list[mx.array]:
        (inputs, _), rule = primals, self.rule
        needs = _reached(self.needed, inputs)
        pairs = zip(cotangents, _reached(self.used, results), strict=True)
        given = [dy if is_used else None for dy, is_used in pairs]
        residuals = rule.residuals(inputs, self._tapped(inputs, results))
        gradients = backward_on_share(
            functools.partial(_naming_loops, rule, rule.backward), residuals, given, needs
        )
        dense = (_zeros(x) if dx is None else dx for x, dx in zip(inputs, gradients, strict=True))
        return [*dense, *cotangents]  # These reach only what the forward closes over.

    def _refuse_forward_mode(self, *_: object) -> NoReturn:
        raise self.rule.forward_mode_error()

    def _join_rows(self, stacks: Any, axes: Any) -> tuple[list[mx.array], list[int]]:
        """Left to itself, `mx.vmap` would drop the backward."""
        (inputs, results), (input_axes, result_axes) = stacks, axes
        pairs = zip([*inputs, *results], [*input_axes, *result_axes], strict=True)
        rows = next(x.shape[axis] for x, axis in pairs if axis is not None)
        inputs = [
            x if axis is None else mx.moveaxis(x, axis, 0)
            for x, axis in zip(inputs, input_axes, strict=True)
        ]
        results = [
            mx.broadcast_to(y, (rows, *y.shape)) if axis is None else mx.moveaxis(y, axis, 0)
            for y, axis in zip(results, result_axes, strict=True)
        ]
        rule = mapped(self.rule, [axis is not None for axis in input_axes])
        if self.rule.first_call:
            rule = _refusing_rows(rule, mode().notes.get("rows", ()))
        return _Joint(rule).join(inputs, results), [0] * len(results)


def _reached(noted: set[int], arrays: Arrays) -> list[bool]:
    """Takes what the taps have noted. A lone array has none."""
    flags = [index in noted if noted else is_inexact(x) for index, x in enumerate(arrays)]
    noted.clear()
    return flags


def _tap(note: Callable[[int], None], index: int, x: mx.array, *sensors: mx.array) -> mx.array:
    def backward(_: object, cotangent: mx.array, __: object) -> list[mx.array]:
        note(index)
        return [cotangent, *map(_zeros, sensors)]

    return custom(lambda x, *_: x, backward)(x, *sensors)


def _refusing_closures(rule: Rule, result: mx.array) -> mx.array:
    """Refuses a gradient through the result. The inputs are stopped, so it must be for a closure."""

    def refuse(*_: object) -> NoReturn:
        raise rule.closure_error()

    guard = custom(lambda x: x, refuse, refuse, lambda x, axis: (_refusing_closures(rule, x), axis))
    return guard(result) if is_inexact(result) else result


def _refusing_rows(rule: Rule, rows: Arrays) -> Rule:
    """The rule of a map that has ended, whose backward must not close over that map's placeholders."""

    def backward(*args: Any) -> list[mx.array | None]:
        gradients = rule.backward(*args)
        if any(dx is not None and is_computed_from(dx, rows) for dx in gradients):
            raise rule.closure_error()
        return gradients

    return rule.but(backward=backward) if rows else rule


def _naming_loops(rule: Rule, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except UnboundedLoopError as error:
        if isinstance(error, Refusal):
            raise
        raise needs_values(f"{rule.label} loops until its values say to stop") from error


def _zeros(x: mx.array) -> mx.array:
    return mx.broadcast_to(mx.array(0, x.dtype), x.shape)
