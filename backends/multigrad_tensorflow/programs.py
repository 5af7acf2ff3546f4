"""Reads a function's graph as a `Program`."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from multigrad.extend import Linear, Node, Program, Tensor

# Nothing public gives the graph of a branch, of a loop's body or of a call.
from tensorflow.python.ops.control_flow_util_v2 import get_func_graph

from multigrad_tensorflow.transposes import TRUE_TRANSPOSE

_HIDING = ("PreventGradient", "StopGradient")
_LINEAR = Linear.by_name(
    (Linear.ALL, "Add AddN AddV2 BiasAdd Complex Pack Sub"),
    (
        Linear.FIRST,
        "AvgPool AvgPool3D BatchToSpaceND BiasAddGrad BroadcastTo Cast CheckNumerics Conj "
        "ConjugateTranspose Cumsum DepthToSpace Diag DiagPart DivNoNan EnsureShape ExpandDims "
        "ExtractImagePatches FFT FFT2D FFT3D GatherNd GatherV2 IFFT IFFT2D IFFT3D IRFFT IRFFT2D "
        "Identity Imag MatrixBandPart Mean MirrorPad MirrorPadGrad Neg OptionalGetValue Pad "
        "PreventGradient RFFT RFFT2D Real RealDiv Reshape ResizeBicubic ResizeBilinear "
        "ResizeNearestNeighbor ReverseSequence ReverseV2 Roll ScaleAndTranslate SegmentSum Slice "
        "Snapshot SpaceToBatchND SpaceToDepth SplitV Squeeze StopGradient StridedSlice Sum "
        "TensorListFromTensor TensorListGather TensorListGetItem TensorListPopBack TensorListStack "
        "Tile Transpose Unpack UnsortedSegmentSum",
    ),
    (Linear.SECOND, "AvgPoolGrad Fill MatrixSolve MatrixTriangularSolve ScatterNd Split"),
    (
        Linear.EITHER,
        "BatchMatMulV2 BatchMatMulV3 Conv Conv2D Conv3D Cross DepthwiseConv2dNative Einsum MatMul Mul "
        "MulNoNan",
    ),
    (Linear.ALL_BUT_FIRST, "Select SelectV2"),
    (
        [{0, 1}],
        "MatrixSetDiagV3 TensorListPushBack TensorListScatterIntoExistingList XlaDynamicUpdateSlice",
    ),
    (
        [{0, 2}],
        "MatrixDiagPartV3 PadV2 TensorListSetItem TensorScatterAdd TensorScatterSub TensorScatterUpdate",
    ),
    ([{0, 4}], "MatrixDiagV3 TensorStridedSliceUpdate"),
    ([{2}], "DenseBincount"),
)
_ZEROS = ("EmptyTensorList", "TensorListReserve", "ZerosLike")
_OF_SHAPES = re.compile(r"OnesLike|Rank|ShapeN?|Size|TensorList(ElementShape|Length)")
_GRADIENT_KERNEL = re.compile(r"Grad|Backprop")
_COTANGENTS = ("dy", "grad", "gradients", "grads", "out_backprop", "y_backprop")


def record(
    function: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    constants: Sequence[Tensor],
) -> Program:
    def flat(*values: Tensor) -> list[Tensor]:
        results = function(values[: len(inputs)], values[len(inputs) :])
        return list(map(tf.convert_to_tensor, results))

    specs = [
        tf.TensorSpec(x.shape, x.dtype) for x in map(tf.convert_to_tensor, (*inputs, *constants))
    ]
    graph = tf.function(flat, autograph=False).get_concrete_function(*specs).graph
    nodes = [Node("input", size=_size(x)) for x in inputs]
    return Program(nodes, _inlined(graph, nodes))


def _inlined(graph: Any, arguments: Sequence[Node]) -> list[Node]:
    """The graph's further inputs, such as what it has captured, are constants."""
    nodes = {x.name: node for x, node in zip(graph.inputs, arguments, strict=False)}
    pending = [y.op for y in graph.outputs]
    while pending:  # A gradient can rewrite a node to take later ones, so their order is no guide.
        op = pending.pop()
        if op.outputs[0].name in nodes:
            continue
        if missing := [x.op for x in op.inputs if x.name not in nodes]:
            pending += [op, *missing]
        else:
            results = _results(op, [nodes[x.name] for x in op.inputs])
            nodes.update(zip((y.name for y in op.outputs), results, strict=True))
    return [nodes[y.name] for y in graph.outputs]


def _size(x: Tensor) -> int:
    return math.prod(n or 1 for n in x.shape) if x.shape.rank else 1


def _results(op: tf.Operation, arguments: list[Node]) -> list[Node]:
    name = op.type

    def called(function: Any, given: Sequence[Node]) -> list[Node]:
        shapes = [x.shape for x in op.inputs[len(op.inputs) - len(given) :]]
        return _inlined(get_func_graph(op, shapes, function.name), given)

    if name == "Const":
        value = op.outputs[0]
        return [Node.constant(value.dtype.is_numeric and not np.any(tf.get_static_value(value)))]
    if name in _ZEROS or _OF_SHAPES.fullmatch(name):
        return [Node.constant(name in _ZEROS) for _ in op.outputs]
    if name == "IdentityN" and TRUE_TRANSPOSE in op.name:
        return [Node(name, arguments[1:], Linear.ALL, size=_size(y)) for y in op.outputs]
    if name == "IdentityN":
        is_custom = "_gradient_op_type" in op.node_def.attr
        return [Node("a custom gradient", [x], Linear.ALL, is_custom) for x in arguments]
    if name.endswith("PartitionedCall"):
        return called(op.get_attr("f"), arguments)
    if name in ("If", "StatelessIf", "Case", "StatelessCase"):
        columns = zip(*[called(each, arguments[1:]) for each in _branches(op)], strict=True)
        return [Node(name, [arguments[0], *each], Linear.ALL_BUT_FIRST) for each in columns]
    if name in ("While", "StatelessWhile"):
        carry = [Node(name, [x], Linear.ALL) for x in arguments]
        goes_on = called(op.get_attr("cond"), carry)
        for node, result in zip(carry, called(op.get_attr("body"), carry), strict=True):
            node.arguments.append(result)
        return [Node(name, [*goes_on, x], Linear.SECOND) for x in carry]
    return [Node(name, arguments, _groups(op), name in _HIDING, _size(y)) for y in op.outputs]


def _branches(op: tf.Operation) -> list[Any]:
    if op.type.endswith("Case"):
        return op.get_attr("branches")
    return [op.get_attr("then_branch"), op.get_attr("else_branch")]


def _groups(op: tf.Operation) -> Sequence[Any]:
    count = len(op.inputs)
    if op.type == "Cast" and op.inputs[0].dtype.real_dtype.is_floating:
        return Linear.FIRST if op.outputs[0].dtype.real_dtype.is_floating else ()
    if op.type == "ConcatV2":
        return [range(count - 1)]
    if op.type == "DynamicStitch":
        return [range(count // 2, count)]
    if op.type not in _LINEAR and _GRADIENT_KERNEL.search(op.type):
        names = [each.name for each in op.op_def.input_arg]
        return [{index} for index, each in enumerate(names) if each in _COTANGENTS]
    return _LINEAR.get(op.type, ())
