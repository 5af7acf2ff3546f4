"""Records the operators that a function runs as a `Program`.

The function runs on real values, as `keras.ops.cond` and `while_loop` are plain Python on torch.
"""

import collections
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from multigrad.extend import Linear, Node, Program, Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

# An operator's name stands for its in-place and copying forms too. Positions count all of its parameters.
_LINEAR = Linear.by_name(
    ([{0, 1}], "add complex diagonal_scatter rsub select_scatter slice_scatter sub"),
    (
        Linear.FIRST,
        "_adaptive_avg_pool2d _adaptive_avg_pool3d _conj _fft_c2c _fft_c2r _fft_r2c _neg_view "
        "_reshape_alias _to_copy _unsafe_view alias as_strided avg_pool2d avg_pool3d cat clone col2im "
        "conj_physical cumsum detach diag_embed diagonal div embedding expand flip gather im2col index "
        "index_select masked_select mean neg permute reflection_pad1d reflection_pad2d repeat "
        "replication_pad1d replication_pad2d roll select slice split split_with_sizes squeeze stack "
        "sum t trace transpose tril triu unbind unfold unsqueeze upsample_bicubic2d "
        "upsample_bilinear2d upsample_nearest2d view view_as_complex view_as_real deg2rad rad2deg "
        "ldexp rot90 _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact2d",
    ),
    (Linear.SECOND, "_linalg_solve_ex bincount linalg_lstsq linalg_solve_triangular"),
    (Linear.EITHER, "bmm dot linalg_cross mm mul mv vdot"),
    (Linear.ALL_BUT_FIRST, "where"),
    ([{0, 1}, {1}], "copy fill"),
    ([{0, 2}], "_index_put_impl constant_pad_nd index_put masked_fill masked_scatter"),
    ([{0, 3}], "index_add index_copy scatter scatter_add scatter_reduce"),
    ([{0, 1}, {0, 2}], "addcmul addmm baddbmm"),
    ([{0, 2}, {1, 2}], "convolution"),
)
_ZEROS = re.compile(r"_efficientzerotensor|zero|(new_)?(empty|zeros)(_like|_strided)?")
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0}  # By the value's position.
_OF_SHAPES = ("new_ones", "ones_like")
_READS = ("__array__", "__dlpack__", "data_ptr", "numpy", "tolist")  # These run no operator.


def record(
    function: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    constants: Sequence[Tensor],
) -> Program:
    nodes = [Node("input") for _ in inputs]
    with _Recorder() as recorder, _Reads(recorder):
        results = function(list(map(recorder.named, inputs, nodes)), constants)
        outputs = list(map(recorder.node_of, results))
    if recorder.reads:  # Python may have chosen any of the operators by these values.
        outputs = [Node("Python", [y, *recorder.reads], Linear.FIRST) for y in outputs]
    return Program(nodes, outputs, is_general=not recorder.reads)


def memory_of(x: Tensor) -> int:
    """A number that a tensor shares with its views."""
    return x.untyped_storage()._cdata if x.layout == torch.strided else id(x)


class _Recorder(TorchDispatchMode):
    """Under `torch.func` it sees other objects than Python does, so a copy carries a node across."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: list[Node] = []  # The values that Python has read.
        self._nodes = WeakIdKeyDictionary()  # Each with the number of edits that it accounts for.
        self._edits: dict[int, list[Node]] = collections.defaultdict(list)  # By memory.
        self._copied = Node.constant()
        self._name_of_copy: Node | None = None

    def named(self, x: Tensor, node: Node) -> Tensor:
        self._name_of_copy = node
        return x.clone()

    def node_of(self, x: Tensor) -> Node:
        x.clone()
        return self._copied

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, parameters = kwargs or {}, operator._schema.arguments
        given = [
            *args,
            *(kwargs.get(each.name, each.default_value) for each in parameters[len(args) :]),
        ]
        arguments = list(map(self._node, given))
        result = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__.removesuffix("_")
        name = name if name in _LINEAR else name.removesuffix("_copy")
        if name == "clone":
            self._copied, arguments[0] = arguments[0], self._name_of_copy or arguments[0]
            self._name_of_copy = None
        if isinstance(result, numbers.Number) and operator.namespace != "prim":
            self.reads += arguments
        for y in result if isinstance(result, list | tuple) else [result]:
            if isinstance(y, torch.Tensor):
                node = _result(name, operator, given, arguments, y)
                edits = self._edits[memory_of(y)]
                edits += [node] * operator._schema.is_mutable
                self._nodes[y] = node, len(edits)
        return result

    def _node(self, value: Any) -> Node:
        if isinstance(value, list | tuple):
            return Node("list", list(map(self._node, value)), Linear.ALL)
        if not isinstance(value, torch.Tensor):
            return Node.constant(value is None or (isinstance(value, int | float) and not value))
        node, count = self._nodes.get(value) or (Node.constant(), 0)
        edits = self._edits[memory_of(value)][count:]  # They came through another view.
        return Node("an edit in place", [node, *edits], Linear.ALL) if edits else node


class _Reads(torch.overrides.TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _READS:
            self.recorder.reads.append(self.recorder.node_of(args[0]))
        return function(*args, **(kwargs or {}))


def _result(
    name: str, operator: Any, given: Sequence[Any], arguments: list[Node], y: Tensor
) -> Node:
    if _ZEROS.fullmatch(name) or name in _OF_SHAPES:
        return Node.constant(is_zero=name not in _OF_SHAPES)
    if name in _FILLS:
        return arguments[_FILLS[name]]
    if name == "lift_fresh":  # That is how `torch.tensor` shows.
        with torch._C.DisableTorchFunction():
            return Node.constant(
                type(y) is torch.Tensor and not y.is_meta and not np.any(y.tolist())
            )
    names = [each.name for each in operator._schema.arguments]
    groups = _LINEAR.get(name, ())
    if "_backward" in name:
        groups = [{index} for index, each in enumerate(names) if each.startswith("grad")][:1]
    settings = dict(zip(names, given, strict=True))
    is_rounded = name in ("_to_copy", "copy", "sum", "cumsum") and _rounds(given, y)
    if (
        is_rounded
        or settings.get("rounding_mode")
        or settings.get("reduce", "sum") not in ("sum", "add")
        or "view.dtype" in str(operator)
    ):
        groups = ()
    return Node(name, arguments, groups, name == "detach" or not torch.is_grad_enabled())


def is_inexact(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _rounds(given: Sequence[Any], y: Tensor) -> bool:
    return any(map(is_inexact, given)) and not is_inexact(y)
