"""MLX as the author of foreign code. It needs `mlx`, and not `keras-mlx`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from multigrad.extend import Flat, Guest, KeptPullback, Order, ResultSpec, Tensor, Traits, replaced


class _Traced(Exception):
    """Abandons a map, whose placeholders were all that was wanted."""


class MlxGuest(Guest):
    name = "mlx"
    runs_python = True

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, mx.array)

    def trace(self, function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
        outputs, key = list[Tensor](), mx.random.state[0].tolist()

        def run(placeholders: list[Tensor]) -> None:
            outputs.extend(function(*placeholders))
            raise _Traced

        with contextlib.suppress(_Traced):
            mx.vmap(run)([mx.zeros((1, *x.shape), _dtype(x.dtype)) for x in inputs])
        results = [ResultSpec(y.shape, str(y.dtype).rpartition(".")[2]) for y in outputs]
        return Traits(results, draws=mx.random.state[0].tolist() != key)

    def needs_values(self, error: Exception) -> bool:
        return "Attempting to eval an array" in str(error)

    def compile(self, function: Flat) -> Flat:
        """`mx.compile` would repeat its draws."""
        return function

    def keeping(
        self, function: Flat, varied: tuple[int, ...]
    ) -> Callable[..., tuple[list[Tensor], KeptPullback]]:
        """MLX has no pullback to keep, so code that draws has no gradient."""
        return lambda *inputs: (function(*inputs), lambda *_: None)

    def derivative(self, function: Flat, orders: tuple[Order, ...]) -> Flat:
        return functools.reduce(_differentiated, orders, function)

    def from_host(self, value: Any) -> Tensor:
        if not isinstance(value, np.ndarray):
            return mx.array(mx.from_dlpack(value))
        return mx.array(np.require(value, requirements="C"), _dtype(value.dtype.name))

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return np.array(tensor.astype(mx.float32) if tensor.dtype == mx.bfloat16 else tensor)


def _dtype(name: str) -> mx.Dtype:
    return mx.bool_ if name == "bool" else getattr(mx, name)


def _differentiated(function: Flat, order: Order) -> Flat:
    def derivative(*args: Tensor) -> list[Tensor]:
        inputs, cotangents = args[: -len(order.used)], args[-len(order.used) :]

        def used(*primals: Tensor) -> list[Tensor]:
            outputs = function(*replaced(inputs, order.varied, primals))
            # `mx.vjp` would pass over a stopped result, and give its cotangent to the next.
            return [mx.contiguous(outputs[index]) for index in order.used]

        return mx.vjp(used, [inputs[index] for index in order.varied], list(cotangents))[1]

    return derivative
