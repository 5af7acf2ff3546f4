"""Lists a function's operations, as `mx.export_function` gives them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from keras_mlx.src.ops.core import _unstack_leading
from multigrad.extend import Linear, Node, Program, Tensor, noting

from multigrad_mlx.hooks import CUSTOM_GRADIENTS, STOPPED_GRADIENTS
from multigrad_mlx.traces import has_values, tracing

_LINEAR = Linear.by_name(
    (Linear.ALL, "Add Concatenate Subtract Pad"),
    (Linear.ALL_BUT_FIRST, "Select"),
    (Linear.EITHER, "Convolution Matmul Multiply"),
    (
        Linear.FIRST,
        "AsStrided AsType Broadcast Conjugate Depends Divide DynamicSlice ExpandDims FFT "
        "Flatten Full Gather GatherAxis Imag Negative Real Reshape Slice Split Squeeze Transpose "
        "Unflatten",
    ),
    (({0, 1},), "DynamicSliceUpdate"),
    (({0, 2}, {1, 2}), "AddMM"),
)
# Their first setting is a `ReduceType` of MLX's C++ classes. These are its values for a sum or an overwrite.
_LINEAR_KINDS = {
    "Reduce": {2},
    "Scan": {2},
    "Scatter": {2, 4},
    "ScatterAxis": {0, 1},
    "SliceUpdate": {2, 4},
}


def record(
    function: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    constants: Sequence[Tensor],
) -> Program:
    parts: list[dict[str, Any]] = []

    def flat(*arrays: Tensor) -> list[Tensor]:
        return list(function(arrays[: len(inputs)], arrays[len(inputs) :]))

    with (
        tracing("compile"),
        noting(is_recording=True, can_abandon=False),
        CUSTOM_GRADIENTS.by(_see_through),
        STOPPED_GRADIENTS.by(_mark_as_stopped),
    ):
        mx.export_function(parts.append, flat, *map(mx.zeros_like, [*inputs, *constants]))
    lists = {part["type"]: part[part["type"]] for part in parts if part["type"] in part}
    nodes = {name: Node("input") for name, *_ in lists["inputs"]}
    nodes |= {name: Node.constant(_is_zero(value)) for name, value in lists["constants"]}
    for part in parts:
        if part["type"] == "primitive":
            arguments = [nodes[name] for name, *_ in part["inputs"]]
            nodes |= {name: _node(part, arguments, *form) for name, *form in part["outputs"]}
    given = [nodes[name] for name, *_ in lists["inputs"][: len(inputs)]]
    return Program(given, [nodes[name] for name, *_ in lists["outputs"]])


def _see_through(proceed: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """The export fails on a custom function, and `keras.ops.unstack` is one."""
    return tuple(*args) if function is _unstack_leading else proceed(function, *args, **kwargs)


def _mark_as_stopped(stop: Callable[..., Tensor], x: Tensor) -> Tensor:
    """The export leaves out `mx.stop_gradient`, and keeps this step, which Keras has no use for."""
    return mx.depends(y := stop(x), y)


def _is_zero(value: Tensor) -> bool:
    return value.size == 1 and has_values(value) and not value.item()


def _node(
    part: dict[str, Any], arguments: list[Node], shape: Sequence[int], dtype: mx.Dtype
) -> Node:
    name, settings = part["name"], part["arguments"]
    groups = _LINEAR.get(name, ())
    if name in _LINEAR_KINDS and int(settings[0]) in _LINEAR_KINDS[name]:
        groups = (
            {0, len(arguments) - 1},
        )  # The array and its updates, but no indices between them.
    if not mx.issubdtype(dtype, mx.inexact):
        groups = ()
    return Node(name.lower(), arguments, groups, name == "Depends", math.prod(shape))
