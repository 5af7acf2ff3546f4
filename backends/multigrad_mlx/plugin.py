"""multigrad's plugin for MLX: it joins the parts, and holds the short methods."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import mlx.core as mx
import numpy as np
from keras import ops
from multigrad.extend import HostFunction, ResultSpec, Tensor, Unsupported, is_building

from multigrad_mlx.autodiff import MlxAutodiff
from multigrad_mlx.compiler import MlxCompiler
from multigrad_mlx.edits import edits_of
from multigrad_mlx.maps import MlxMaps
from multigrad_mlx.operators import as_on_other_engines
from multigrad_mlx.repairs import RIGHT_IN_KERAS
from multigrad_mlx.replicas import Processes
from multigrad_mlx.state import MlxState
from multigrad_mlx.switch import without_compiler
from multigrad_mlx.traces import has_values, in_transform, needs_values, open_traces


class MlxPlugin(MlxAutodiff, MlxMaps, MlxCompiler, MlxState):
    tensor_type = mx.array
    replicas = Processes()
    needless_repairs = RIGHT_IN_KERAS
    pools_share_ties = True
    edits_of = staticmethod(edits_of)

    def host_call(
        self,
        label: str,
        function: HostFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        """MLX has no callback, so a trace that gets here is abandoned."""
        if is_building() or "shapes" in (traces := open_traces()):
            return [ops.zeros(spec.shape, spec.dtype) for spec in results]
        if set(traces) - {"unknown"} or not has_values(*inputs):
            raise needs_values(f"{label} calls Python")
        arrays = function(list(map(ops.convert_to_numpy, inputs)), False)
        if any(y.dtype == np.int64 and (y != y.astype(np.int32)).any() for y in arrays):
            raise OverflowError(
                f"{label} gave integers beyond int32, which Keras on MLX can't hold."
            )
        return [ops.convert_to_tensor(y, x.dtype) for y, x in zip(arrays, results, strict=True)]

    def check(self, failure: Tensor, messages: Sequence[str]) -> Tensor:
        if "shapes" in (traces := open_traces()):
            return failure
        if has_values(failure):
            return super().check(failure, messages)
        if "unknown" in traces:  # The user's own trace can't be abandoned.
            return failure
        raise needs_values("A solver tests its result")

    def compiles_calls_to(self, callee: str) -> bool:
        return False

    def on_host(self, tensor: Tensor) -> np.ndarray | None:
        is_readable = mx.default_device() == mx.cpu and tensor.dtype != mx.bfloat16
        return np.asarray(tensor) if is_readable and not in_transform() else None

    def immutable(self, tensor: Tensor) -> Tensor:
        return copy.copy(tensor)  # A new name for the same node, which `x[i] = y` moves alone.

    def stepping(self, label: str, lock: AbstractContextManager[Any] | None = None) -> ExitStack:
        (blocks := as_on_other_engines()).enter_context(super().stepping(label, lock))
        return blocks

    def setting(self, name: Any) -> AbstractContextManager[Any]:
        if name in ("float64", "float64 by default"):
            raise Unsupported.of(
                "precision",
                "On MLX, Keras has no float64: `keras-mlx` narrows it to float32. Stay in float32, or "
                "set KERAS_BACKEND to another backend.",
            )
        if name == "compiled code":
            (blocks := as_on_other_engines()).enter_context(without_compiler())
            return blocks
        return super().setting(name)
