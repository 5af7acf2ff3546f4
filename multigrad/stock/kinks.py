"""Repairs of elementwise functions: their slopes at kinks, zeros and ties.

Each gets the backend's own function as `proceed`. A `where` passes no gradient to the side that it doesn't
take, but NaN times zero is NaN, so a singular point is also kept out of the argument.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.hooks import Handler
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_float

Proceed = Callable[..., Tensor]
_SELU_SLOPE = 1.0507009873554804934 * 1.6732632423543772848


def is_float_tensor(x: Any) -> bool:
    return isinstance(x, (plugin().tensor_type, keras.Variable)) and is_float(dtype_of(x))


def _is_float_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def for_floats(repair: Handler) -> Handler:
    """Leaves a call alone unless it is on dense tensors, and one of them holds floats."""

    @functools.wraps(repair)
    def handler(proceed: Proceed, *args: Any, **kwargs: Any) -> Tensor:
        is_sparse = any(hasattr(x, "todense") or hasattr(x, "dense_shape") for x in args)
        if is_sparse or not any(is_float_tensor(x) or _is_float_array(x) for x in args):
            return proceed(*args, **kwargs)
        held = (keras.Variable, np.ndarray)
        first, *rest = (ops.convert_to_tensor(x) if isinstance(x, held) else x for x in args)
        return repair(proceed, _array(first) if isinstance(first, list) else first, *rest, **kwargs)

    return handler


def constant_where(condition: Tensor, x: Tensor) -> Tensor:
    return ops.where(condition, ops.stop_gradient(x), x)


def where(proceed: Proceed, condition: Any, x1: Any = None, x2: Any = None) -> Tensor:
    """Selects by a gather, so that the unused side gets a zero gradient even if the slope is infinite."""
    if x1 is None or x2 is None or not (is_float_tensor(x1) or is_float_tensor(x2)):
        return proceed(condition, x1, x2)
    side, (x1, x2) = (
        ops.stop_gradient(ops.cast(ops.cast(condition, "bool"), "int32")),
        _alike(x1, x2),
    )
    shape = np.broadcast_shapes(*(tuple(x.shape) for x in (side, x1, x2)))
    sides = ops.stack([ops.broadcast_to(x, shape) for x in (x2, x1)])
    return ops.take_along_axis(sides, ops.broadcast_to(side, (1, *shape)), 0)[0]


def _alike(*xs: Any) -> list[Tensor]:
    """The arguments as tensors of the result's dtype."""
    arrays = list(map(_array, xs))
    dtype = keras.backend.result_type(*(getattr(x, "dtype", type(x)) for x in arrays))
    return [ops.convert_to_tensor(x, dtype) for x in arrays]


def _array(x: Any) -> Any:
    return x if isinstance(x, (int, float)) else ops.convert_to_tensor(x)


@for_floats
def flat_at_zero(proceed: Proceed, x: Tensor, *args: Any) -> Tensor:
    return proceed(constant_where(ops.equal(x, 0), x), *args)


@for_floats
def leaky_relu(proceed: Proceed, x: Tensor, negative_slope: float = 0.2) -> Tensor:
    return ops.where(x > 0, x, x * negative_slope)


@for_floats
def celu(proceed: Proceed, x: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x) / alpha))


@for_floats
def selu(proceed: Proceed, x: Tensor) -> Tensor:
    return ops.where(x > 0, proceed(x), _SELU_SLOPE * ops.expm1(ops.where(x > 0, 0, x)))


@for_floats
def gelu(proceed: Proceed, x: Tensor, approximate: bool = True) -> Tensor:
    if dtype_of(x) != "float64":
        return proceed(x, approximate)
    if approximate:
        return x / 2 * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + ops.erf(x / math.sqrt(2)))


@for_floats
def hard_sigmoid(proceed: Proceed, x: Tensor) -> Tensor:
    return ops.relu6(x + 3) / 6 if dtype_of(x) == "float64" else proceed(x)


@for_floats
def hard_tanh(proceed: Proceed, x: Tensor) -> Tensor:
    return ops.clip(x, -1.0, 1.0)


@for_floats
def sparse_sigmoid(proceed: Proceed, x: Tensor) -> Tensor:
    return proceed(constant_where(ops.abs(x) >= 1, x))


@for_floats
def clip(proceed: Proceed, x: Tensor, x_min: Any, x_max: Any) -> Tensor:
    for bound, is_within in ((x_min, ops.greater_equal), (x_max, ops.less_equal)):
        if bound is not None:
            x = ops.where(is_within(x, bound) | ops.not_equal(x, x), x, bound)
    return x


@for_floats
def sharing_ties(proceed: Proceed, x1: Any, x2: Any) -> Tensor:
    x1, x2 = _alike(x1, x2)
    return ops.where(ops.equal(x1, x2) & ops.isfinite(x1), x1 + (x2 - x1) * 0.5, proceed(x1, x2))


@for_floats
def skipping_nan(proceed: Proceed, x1: Any, x2: Any) -> Tensor:
    """Shares ties, and gives no gradient to a NaN that is passed over."""
    x1, x2 = _alike(x1, x2)
    is_first, is_second = ops.isnan(x1), ops.isnan(x2)
    return sharing_ties(
        proceed, constant_where(is_first & ~is_second, x1), constant_where(is_second, x2)
    )


@for_floats
def flat_at_origin(proceed: Proceed, x1: Any, x2: Any) -> Tensor:
    x1, x2 = _alike(x1, x2)
    is_origin = ops.equal(x1, 0) & ops.equal(x2, 0)
    value = proceed(ops.stop_gradient(x1), ops.stop_gradient(x2))
    return ops.where(is_origin, value, proceed(x1, ops.where(is_origin, 1, x2)))


@for_floats
def angle(proceed: Proceed, x: Tensor) -> Tensor:
    return proceed(ops.stop_gradient(x))


@for_floats
def sinc(proceed: Proceed, x: Tensor) -> Tensor:
    """Uses the Taylor series near 0, where the two terms of the quotient's slope cancel."""
    is_near = ops.abs(x) < 0.01
    square = ops.square(math.pi * ops.where(is_near, x, 0))
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42))
    return ops.where(is_near, series, proceed(ops.where(is_near, 1, x)))


@for_floats
def cbrt(proceed: Proceed, x: Tensor) -> Tensor:
    is_zero = ops.equal(x, 0)  # A square root has the same infinite slope there.
    return ops.where(is_zero, ops.sqrt(ops.where(is_zero, x, 1)), proceed(ops.where(is_zero, 1, x)))


@for_floats
def power(proceed: Proceed, x1: Any, x2: Any) -> Tensor:
    if isinstance(x2, (int, float)) and x2 != 0:
        return proceed(x1, x2)
    x1, x2 = _alike(x1, x2)
    x1 = ops.where(ops.equal(x1, 0) & ops.equal(x2, 0), 1, x1)
    return proceed(x1, constant_where(x1 <= 0, x2))


@for_floats
def fmod(proceed: Proceed, x1: Any, x2: Any) -> Tensor:
    x1, x2 = _alike(x1, x2)
    return ops.where(ops.abs(x1) < ops.abs(x2), x1, proceed(x1, x2))


@for_floats
def nextafter(proceed: Proceed, x1: Any, x2: Any) -> Tensor:
    x1, x2 = _alike(x1, x2)
    value = proceed(ops.stop_gradient(x1), ops.stop_gradient(x2))
    return ops.where(ops.isfinite(x1), value + (x1 - ops.stop_gradient(x1)), value)


@for_floats
def ldexp(proceed: Proceed, x1: Any, x2: Any) -> Tensor:
    """Multiplies by two powers of 2, since a single one could overflow where the result doesn't."""
    ones, half = ops.ones_like(x1), ops.floor_divide(x2, 2)
    first, second = proceed(ones, half), proceed(ones, ops.subtract(x2, half))
    return ops.where(ops.isinf(second), proceed(ops.stop_gradient(x1), x2), x1 * first * second)


@for_floats
def gammainc(proceed: Proceed, x1: Any, x2: Any) -> Tensor:
    """Uses the first term of the series at x = 0, and gives 1 for a = 0, as SciPy does."""
    a, x = _alike(x1, x2)
    is_inside, is_start = (a > 0) & (x > 0), (a > 0) & ops.equal(x, 0)
    inside = proceed(ops.where(is_inside, a, 1), ops.where(is_inside, x, 1))
    start = ops.power(ops.where(is_start, x, 1), ops.where(is_start, a, 1))
    outside = ops.where(ops.equal(a, 0) & (x > 0), 1, ops.full_like(inside, math.nan))
    return ops.where(is_inside, inside, ops.where(is_start, start, outside))
