"""Mends tf2onnx for multigrad's graphs, and makes it refuse what it can't convert of them.

Left alone, it logs such a node and writes a file that no runtime can load.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from multigrad.extend import Rule, Tensor, Unsupported

from multigrad_tensorflow.hooks import ONNX_GRAPHS, ONNX_NODES, SCANS

_FLOATS = (np.float16, np.float32, np.float64)
_MARK = re.compile(r"multigrad_part_(\d+)_")
_FOR_UNKNOWN_SIZES = ("BroadcastGradientArgs", "DynamicStitch")
_SIZES_HINT = " Or give every size in `input_signature`."
_labels: list[str] = []


def converting(label: str) -> contextlib.AbstractContextManager[Any]:
    """A block whose nodes, and their gradients, are converted or else refused under this label."""
    ONNX_GRAPHS.always(_mend_if_marked)
    if label not in _labels:
        _labels.append(label)
    return tf.name_scope(f"multigrad_part_{_labels.index(label)}_")


def convertible(rule: Rule, scan: Callable[..., Any]) -> Rule:
    """The rule, with a forward that is converted or refused. `scan` is the plugin's own."""

    def convertible_scan(
        proceed: Callable[..., Any], f: Any, init: Any, xs: Any, length: Any, **options: Any
    ) -> Any:
        if not (tf.is_tensor(init) and tf.is_tensor(xs)) or options["reverse"]:
            return proceed(f, init, xs, length, **options)

        def body(carry: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            new, y = f(*carry, *slices)
            return [new], [tf.zeros_like(new) if y is None else y]

        (last,), (ys,) = scan(body, [init], [xs])
        return last, ys

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        with converting(f"Op {rule.name!r}"), SCANS.by(convertible_scan):
            return rule.forward(inputs)

    return rule.but(forward=forward)


def _mend_if_marked(
    process: Callable[..., Any], main: Any, subgraphs: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    nodes = (node for graph in (main, *subgraphs) for node in graph.get_nodes())
    is_ours = any(_MARK.search(node.name) or node.type == "PreventGradient" for node in nodes)
    with ONNX_NODES.by(_convert_all) if is_ours else contextlib.nullcontext():
        return process(main, subgraphs, *args, **kwargs)


def _guard(graph: Any, node: Any, **_: Any) -> None:
    """A `PreventGradient` stands behind each op, and only matters to a derivative."""
    node.type = "Identity"


def _where(stock: Callable[..., None], graph: Any, node: Any, **kwargs: Any) -> None:
    """tf2onnx would blend the two sides, and a NaN on the unused one would show."""
    from tf2onnx.utils import map_onnx_to_numpy_type

    if map_onnx_to_numpy_type(graph.get_dtype(node.output[0])) in _FLOATS:
        node.set_attr("handles_nan", True)
    stock(graph, node, **kwargs)


def _loop(stock: Callable[..., None], graph: Any, node: Any, **kwargs: Any) -> None:
    """tf2onnx makes a constant limit an int64 even for those who read it as an int32."""
    if (limit := node.inputs[1]).is_const() and limit.get_tensor_value() != -1:
        hidden = graph.make_node("Identity", [node.input[1]])
        graph.replace_input(node, node.input[1], hidden.output[0], 1)
    stock(graph, node, **kwargs)


_REPAIRS = {"Select": _where, "SelectV2": _where, "While": _loop, "StatelessWhile": _loop}


def _convert_all(
    convert: Callable[..., Any], graph: Any, handlers: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    if "PreventGradient" not in handlers:  # A loop's body gets those that are mended already.
        handlers = {**handlers, "PreventGradient": (_guard, {})} | {
            kind: (functools.partial(repair, handlers[kind][0]), handlers[kind][1])
            for kind, repair in _REPAIRS.items()
        }
    nodes = [(node, node.type) for node in graph.get_nodes()]
    done, unknown, errors = convert(graph, handlers, *args, **kwargs)
    for node, kind in nodes:
        # A handler may remove a node that it has no use for, or one that it then fails on.
        is_needed = errors or graph.get_node_by_name(node.name) is node
        if is_needed and not node.need_skip() and (mark := _MARK.search(node.name)):
            raise Unsupported.of(
                "export",
                f"{_labels[int(mark[1])]} can't be exported to ONNX from TensorFlow, because tf2onnx "
                f"can't convert its {kind}. Export from another backend, or write a SavedModel."
                + (_SIZES_HINT if kind in _FOR_UNKNOWN_SIZES else ""),
            )
    return done, unknown, errors
