"""Mends tf2onnx for multigrad's graphs, and makes it refuse what it can't convert of them.

Left alone, it logs such a node and writes a file that no runtime can load.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_FLOATS = (np.float16, np.float32, np.float64)
_MARK = re.compile(r"multigrad_part_(\d+)_")
_FOR_UNKNOWN_SIZES = ("BroadcastGradientArgs", "DynamicStitch")
_SIZES_HINT = " Or give every size in `input_signature`."
_labels: list[str] = []


def converting(label: str) -> contextlib.AbstractContextManager[Any]:
    """A block whose nodes, and their gradients, are converted or else refused under this label."""
    _mend()
    if label not in _labels:
        _labels.append(label)
    return tf.name_scope(f"multigrad_part_{_labels.index(label)}_")


@functools.cache
def _mend() -> None:
    from tf2onnx import tfonnx, utils
    from tf2onnx.handler import tf_op
    from tf2onnx.onnx_opset.controlflow import Select, While

    tfonnx.tensorflow_onnx_mapping = functools.partial(_convert_all, tfonnx.tensorflow_onnx_mapping)

    @tf_op("PreventGradient")
    class Guard:
        """It stands behind each op, and only matters to a derivative."""

        @classmethod
        def version_1(cls, graph: Any, node: Any, **_: Any) -> None:
            node.type = "Identity"

    @tf_op(["Select", "SelectV2"])
    class Where:
        """tf2onnx would blend the two sides, and a NaN on the unused one would show."""

        @classmethod
        def version_9(cls, graph: Any, node: Any, **kwargs: Any) -> None:
            if utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0])) in _FLOATS:
                node.set_attr("handles_nan", True)
            Select.version_9(graph, node, **kwargs)

    @tf_op(["While", "StatelessWhile"])
    class Loop:
        """tf2onnx makes a constant limit an int64 even for those who read it as an int32."""

        @classmethod
        def version_7(cls, graph: Any, node: Any, **kwargs: Any) -> None:
            if (limit := node.inputs[1]).is_const() and limit.get_tensor_value() != -1:
                hidden = graph.make_node("Identity", [node.input[1]])
                graph.replace_input(node, node.input[1], hidden.output[0], 1)
            While.version_7(graph, node, **kwargs)


def _convert_all(convert: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    nodes = [(node, node.type) for node in graph.get_nodes()]
    done, unknown, errors = convert(graph, *args, **kwargs)
    for node, kind in nodes:
        # A handler may remove a node that it has no use for, or one that it then fails on.
        is_needed = errors or graph.get_node_by_name(node.name) is node
        if is_needed and not node.need_skip() and (mark := _MARK.search(node.name)):
            raise NotImplementedError(
                f"{_labels[int(mark[1])]} can't be exported to ONNX from TensorFlow, because tf2onnx "
                f"can't convert its {kind}. Export from another backend, or write a SavedModel."
                + (_SIZES_HINT if kind in _FOR_UNKNOWN_SIZES else "")
            )
    return done, unknown, errors
