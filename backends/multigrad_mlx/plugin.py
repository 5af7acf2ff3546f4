"""multigrad's plugin for MLX: it joins the parts, and holds the short methods."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import mlx.core as mx
from keras import ops
from multigrad.extend import (
    Caller,
    HostFunction,
    ResultSpec,
    Tensor,
    Unsupported,
    in_rnn_cell,
    is_building,
    noting,
    take_execution,
)

from multigrad_mlx.autodiff import MlxAutodiff
from multigrad_mlx.compiler import MlxCompiler
from multigrad_mlx.hooks import AUGMENTED_ASSIGNMENTS, OPERATORS
from multigrad_mlx.traces import has_values, in_transform, is_our_request, needs_values, open_traces

_Rebinding = type(
    "array",
    (mx.array,),
    {f"__i{name}__": getattr(mx.array, f"__{name}__") for name in OPERATORS},
)


class MlxPlugin(MlxAutodiff, MlxCompiler):
    tensor_type = mx.array

    def host_call(
        self,
        label: str,
        function: HostFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        if is_building() or "shapes" in open_traces():
            return [ops.zeros(spec.shape, spec.dtype) for spec in results]
        if open_traces() or not has_values(*inputs):
            raise needs_values(f"{label} calls Python")
        arrays = function(list(map(ops.convert_to_numpy, inputs)), False)
        return [
            ops.convert_to_tensor(y, spec.dtype) for y, spec in zip(arrays, results, strict=True)
        ]

    def check(self, failure: Tensor, messages: Sequence[str]) -> Tensor:
        if "shapes" in open_traces():
            return failure
        if has_values(failure):
            return super().check(failure, messages)
        if open_traces():
            raise needs_values("A solver tests its result")
        return failure

    def compiles_calls_to(self, callee: str) -> bool:
        return False

    def immutable(self, tensor: Tensor) -> Tensor:
        return _Rebinding(tensor)

    def assign(
        self, variables: Sequence[keras.Variable], values: Sequence[Tensor], as_constants: bool = False
    ) -> None:
        values = list(map(mx.stop_gradient if as_constants else mx.array, values))
        if not in_transform():  # Only the thread that made an array can compute it.
            mx.async_eval(values)
        super().assign(variables, values)

    def wait_for(self, tensors: Sequence[Tensor]) -> None:
        if not in_transform():
            mx.eval(list(tensors))

    def repeats(
        self, use: str, variables: Sequence[keras.Variable], values: Sequence[Tensor] = ()
    ) -> str | None:
        if use == "state" and in_rnn_cell():
            return "an RNN cell"
        return None

    def setting(self, name: Any) -> contextlib.AbstractContextManager[Any]:
        if name in ("float64", "float64 by default"):
            raise Unsupported.of(
                "precision",
                "On MLX, Keras has no float64: `keras-mlx` narrows it to float32. Stay in float32, or "
                "set KERAS_BACKEND to another backend.",
            )
        if name == "compiled code":
            return AUGMENTED_ASSIGNMENTS.by(_rebind)
        return super().setting(name)

    def protect_step(
        self, model: keras.Model, function: Callable[..., Any], caller: Caller
    ) -> Callable[..., Any]:
        """A step that turns out to need values runs again, and from then on, without `mx.compile`."""

        def run(state: Any, batches: Iterator[Any]) -> Any:
            if not model.jit_compile:
                return function(state, batches)
            execution = take_execution(model, batches)
            try:
                with noting(retries_step=True):
                    return function(state, iter(execution))
            except Exception as error:
                if not is_our_request(error):
                    raise
            model.jit_compile = False
            return function(state, iter(execution))

        return run


def _rebind(in_place: Callable[..., Tensor], x: Tensor, y: Any) -> Tensor:
    return in_place(mx.array(x), y)
