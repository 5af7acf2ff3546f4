"""Draws of floats, with the arguments of `keras.random`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import is_tensor
from multigrad.random import rejection
from multigrad.random.gamma_slope import following_alpha
from multigrad.random.parameters import (
    checked_shape,
    float_dtype,
    integer_dtype,
    require,
    values_of,
)
from multigrad.random.streams import KerasSeed, SeedOrKey, Stream

_MASS_WITHIN_2 = math.erf(math.sqrt(2))


def uniform(
    shape: Sequence[Any],
    minval: Any = 0.0,
    maxval: Any = 1.0,
    dtype: Any = None,
    *,
    seed: SeedOrKey,
) -> Tensor:
    """Draws from [minval, maxval), with the same bits on every backend if those are numbers.

    Args:
        shape: Sizes, which may come from `keras.ops.shape`.
        minval: Like each parameter of a distribution, a number, or a tensor that broadcasts to `shape`.
        dtype: A float dtype. Defaults to `keras.config.floatx()`.
        seed: An integer, or a row of `split`, gives the same draw each time. A `SeedGenerator` moves
            on after each.

    Examples:
        >>> tuple(mg.random.uniform((2, 3), seed=7).shape)
        (2, 3)
    """
    shape, (dtype, wide) = checked_shape(shape), float_dtype(dtype)
    for name, bound in (("minval", minval), ("maxval", maxval)):
        require(name, bound, shape, np.isfinite, "finite")
    low, high = values_of(minval), values_of(maxval)
    # Keras's layers pass equal bounds, and reversed ones.
    if not (isinstance(seed, KerasSeed) or low is None or high is None or np.all(low < high)):
        raise ValueError(f"`minval` must be below `maxval`: got {minval}, {maxval}.")
    stream = Stream(seed, shape, (minval, maxval))
    ops, values = stream.ops, stream.units(dtype)
    if not (
        isinstance(minval, numbers.Real) and isinstance(maxval, numbers.Real) and minval < maxval
    ):
        minval, maxval = stream.convert(minval, wide), stream.convert(maxval, wide)
        values = minval + values * (maxval - minval)
    elif (minval, maxval) != (0, 1):
        # A sum and then a product: the other order would be fused, and rounded once, on some engines.
        width = maxval - minval
        values += stream.convert(minval / width, wide)
        values *= stream.convert(width, wide)
        top = float(np.nextafter(np.array(maxval).astype(dtype), np.array(minval).astype(dtype)))
        values = ops.clip(values, stream.convert(minval, wide), stream.convert(top, wide))
    return stream.result(values, dtype)


def normal(
    shape: Sequence[Any], mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, *, seed: SeedOrKey
) -> Tensor:
    """Draws normal values by the Box-Muller transform. The arguments are as for `uniform`."""
    stream, dtype, wide = _scaled_stream(shape, mean, stddev, dtype, seed, 2)
    values = rejection.box_muller(stream.ops, stream.units(wide))
    return stream.result(values * stream.convert(stddev, wide) + stream.convert(mean, wide), dtype)


def truncated_normal(
    shape: Sequence[Any], mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, *, seed: SeedOrKey
) -> Tensor:
    """Draws normal values that lie within two `stddev` of the mean, by inverting their distribution."""
    stream, dtype, wide = _scaled_stream(shape, mean, stddev, dtype, seed)
    values = stream.ops.erfinv((2 * stream.units(wide) - 1) * _MASS_WITHIN_2) * math.sqrt(2)
    values = stream.ops.clip(values, -2, 2)
    return stream.result(values * stream.convert(stddev, wide) + stream.convert(mean, wide), dtype)


def _scaled_stream(
    shape: Sequence[Any], mean: Any, stddev: Any, dtype: Any, seed: SeedOrKey, *inner: int
) -> tuple[Stream, str, str]:
    shape, (dtype, wide) = checked_shape(shape), float_dtype(dtype)
    require("mean", mean, shape, np.isfinite, "finite")
    require("stddev", stddev, shape, lambda x: x >= 0, "a finite number from 0")
    return Stream(seed, shape, (mean, stddev), inner=inner), dtype, wide


def gamma(shape: Sequence[Any], alpha: Any, dtype: Any = None, *, seed: SeedOrKey) -> Tensor:
    """Draws from the gamma distribution with scale 1. The gradient by `alpha` holds the quantile fixed."""
    stream, dtype, (logs,) = _log_gammas(shape, dtype, seed, alpha=alpha)
    return stream.result(stream.ops.exp(logs), dtype)


def beta(
    shape: Sequence[Any], alpha: Any, beta: Any, dtype: Any = None, *, seed: SeedOrKey
) -> Tensor:
    """Draws from the beta distribution, as a / (a + b) for two gamma draws, whose gradients it follows."""
    stream, dtype, (first, second) = _log_gammas(shape, dtype, seed, alpha=alpha, beta=beta)
    return stream.result(stream.ops.sigmoid(first - second), dtype)


def _log_gammas(
    shape: Sequence[Any], dtype: Any, seed: SeedOrKey, **alphas: Any
) -> tuple[Stream, str, list[Tensor]]:
    """Draws the logarithms of gamma values, since a small `alpha` gives values too small for any float."""
    shape, (dtype, wide) = checked_shape(shape), float_dtype(dtype)
    for name, alpha in alphas.items():
        require(name, alpha, shape, lambda x: x > 0, "finite and above 0")
    stream = Stream(seed, shape, alphas.values(), inner=(len(alphas), rejection.GAMMA_UNITS))
    units, logs = stream.units(wide), []
    for index, given in enumerate(alphas.values()):
        alpha = stream.ops.broadcast_to(stream.convert(given, wide), shape)
        log = rejection.log_gamma(stream.ops, stream.ops.stop_gradient(alpha), units[..., index, :])
        logs.append(
            following_alpha(log, alpha) if is_tensor(given) and stream.ops is keras.ops else log
        )
    return stream, dtype, logs


def binomial(
    shape: Sequence[Any], counts: Any, probabilities: Any, dtype: Any = None, *, seed: SeedOrKey
) -> Tensor:
    """Draws the number of successes in `counts` trials, as floats unless `dtype` is an integer."""
    shape, is_integer = checked_shape(shape), "int" in keras.backend.standardize_dtype(dtype)
    dtype, wide = (integer_dtype(dtype), float_dtype(None)[1]) if is_integer else float_dtype(dtype)
    limit = 2 ** (np.finfo(wide).nmant + 1)
    is_whole = lambda x: (x >= 0) & (x % 1 == 0) & (x.astype(float) <= limit)  # noqa: E731
    require(
        "counts", counts, shape, is_whole, f"whole numbers from 0 to {limit}, which {wide} holds"
    )
    require("probabilities", probabilities, shape, lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
    stream = Stream(seed, shape, (counts, probabilities), inner=(rejection.BINOMIAL_UNITS,))
    n, p = (stream.ops.stop_gradient(stream.convert(x, wide)) for x in (counts, probabilities))
    return stream.result(rejection.binomial(stream.ops, n, p, stream.units(wide)), dtype)
