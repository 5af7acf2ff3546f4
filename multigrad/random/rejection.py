"""Turns uniform numbers into gamma and binomial ones.

Each entry makes a fixed number of attempts, and keeps the first that is accepted. So there is no loop,
and no entry depends on another. All attempts fail less than once in 10⁹ draws, which then give the mode.
Each test is arranged so that no large terms cancel, as the engines would round those differently.
"""

import math

import numpy as np
from multigrad.engine.rule import Tensor
from multigrad.random.libraries import Library

_GAMMA_ATTEMPTS, _BINOMIAL_ATTEMPTS = 8, 18
GAMMA_UNITS, BINOMIAL_UNITS = 3 * _GAMMA_ATTEMPTS + 1, 2 * _BINOMIAL_ATTEMPTS
_SMALL_MEAN, _SMALL_TERMS = 10, 48  # Below that mean, a count beyond these has a chance of 1e-17.


def box_muller(ops: Library, pairs: Tensor) -> Tensor:
    """A normal number for each pair along the last axis."""
    return ops.sqrt(-2 * ops.log(1 - pairs[..., 0])) * ops.cos(2 * math.pi * pairs[..., 1])


@np.errstate(all="ignore")
def log_gamma(ops: Library, alpha: Tensor, units: Tensor) -> Tensor:
    """Returns the log of a gamma draw, by Marsaglia and Tsang (2000).

    For `alpha` below 1, that is a draw for alpha + 1, times u^(1/alpha).
    """
    d = ops.where(alpha < 1, alpha + 1, alpha) - 1 / 3
    first, second, test = (units[..., part:-1:3] for part in range(3))
    y = box_muller(ops, ops.stack([first, second], axis=-1)) / ops.sqrt(9 * d[..., None])
    is_accepted = (y > -1) & (ops.log(1 - test) <= 3 * d[..., None] * _log1p_after(ops, y, 3))
    log = ops.log(d) + 3 * ops.log1p(_first(ops, is_accepted, y))
    log = ops.where(alpha < 1, log + ops.log(1 - units[..., -1]) / alpha, log)
    return ops.where(alpha > 0, log, log * math.nan)


@np.errstate(all="ignore")
def binomial(ops: Library, n: Tensor, p: Tensor, units: Tensor) -> Tensor:
    """Counts the rarer outcome: by inversion if its mean is small, and else by rejection."""
    rare = ops.minimum(p, 1 - p)
    arguments = ops, n[..., None], rare[..., None], units
    count = ops.where(n * rare < _SMALL_MEAN, _by_inversion(*arguments), _by_rejection(*arguments))
    count = ops.where(p > 0.5, n - count, count)
    return ops.where((rare >= 0) & (n >= 0), count, count * math.nan)


def _by_inversion(ops: Library, n: Tensor, p: Tensor, units: Tensor) -> Tensor:
    k = ops.cumsum(ops.ones_like(ops.concatenate([n] * _SMALL_TERMS, axis=-1)), axis=-1)
    # Chances of 1, 2, … successes over that of none, and their running sums.
    sums = ops.cumsum(ops.cumprod(ops.maximum(n + 1 - k, 0) / k * (p / (1 - p)), axis=-1), axis=-1)
    target = units[..., :1] * (1 + sums[..., -1:]) - 1
    is_passed = ops.concatenate([target >= 0, target >= sums], axis=-1)
    return ops.minimum(ops.sum(ops.cast(is_passed, n.dtype), axis=-1), n[..., 0])


def _by_rejection(ops: Library, n: Tensor, p: Tensor, units: Tensor) -> Tensor:
    """Hörmann's BTRS (1993), for the distance from the mode."""
    spread, mode = ops.sqrt(n * p * (1 - p)), ops.floor((n + 1) * p)
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    # The `floor` keeps a compiler from fusing or regrouping this difference of large numbers.
    center = (ops.floor(n * p * 4096) - mode * 4096) / 4096 + 0.5
    u, v = units[..., 0::2] - 0.5, 1 - units[..., 1::2]
    margin = 0.5 - ops.abs(u)
    step = ops.floor((2 * a / margin + b) * u + center)
    height = ops.log(v * (2.83 + 5.1 / b) * spread / (a / (margin * margin) + b))
    log_ratio = (
        step * ops.log(p * (n - mode + 1) / ((1 - p) * (mode + 1)))
        - _log_rising(ops, mode + 1, step)
        - _log_rising(ops, n - mode + 1, -step)
    )
    is_accepted = (step >= -mode) & (step <= n - mode) & (height <= log_ratio)
    return mode[..., 0] + _first(ops, is_accepted, step)


def _log_rising(ops: Library, x: Tensor, step: Tensor) -> Tensor:
    """log(Γ(x + step) / (Γ(x)·x^step)), by Stirling's series."""

    def tail(x: Tensor) -> Tensor:
        return (1 / 12 - (1 / 360 - 1 / (1260 * x * x)) / (x * x)) / x

    y = step / x
    leading = x * ((1 + y) * _log1p_after(ops, y, 1) + y * y)
    return leading - 0.5 * ops.log1p(y) + tail(x + step) - tail(x)


def _log1p_after(ops: Library, y: Tensor, order: int) -> Tensor:
    """log(1 + y) without the terms of its series up to this order."""
    terms, power = [], y
    for k in range(1, order + 13):
        terms.append(power / k)
        power = -power * y
    near, far = sum(reversed(terms[order:])), ops.log1p(y) - sum(terms[:order])
    return ops.where(ops.abs(y) < 0.1, near, far)


def _first(ops: Library, is_accepted: Tensor, values: Tensor) -> Tensor:
    """The first accepted value along the last axis, or zero."""
    is_first = is_accepted & (ops.cumsum(ops.cast(is_accepted, "int32"), axis=-1) < 2)
    return ops.sum(ops.where(is_first, values, ops.zeros_like(values)), axis=-1)
