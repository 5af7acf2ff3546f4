"""How a gamma draw moves with `alpha` if its quantile stays fixed (Figurnov et al., 2018).

The slope of a rejection sampler's own arithmetic would be biased.
"""

import numpy as np
from keras import ops
from multigrad.core.op import op
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of

# The trapezoidal rule on (0, ∞), after the substitution t = exp(v − exp(−v)).
_STEP = 0.125
_V = np.arange(-3.5, 5, _STEP)
_NODES = np.exp(_V - np.exp(-_V))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_V))


@op(name="multigrad.log_gamma_draw", linear=True)
def following_alpha(log_draw: Tensor, alpha: Tensor) -> Tensor:
    """Returns `log_draw`, as a function of `alpha`."""
    return log_draw


@following_alpha.backward
def _(dy: Tensor, output: Tensor, alpha: Tensor) -> tuple[None, Tensor]:
    """−∂F/∂α over z times the density, as an integral over the shorter tail, at z·exp(±t)."""
    log, alpha = output[..., None], alpha[..., None]
    z = ops.exp(log)
    is_upper = z > alpha + 1
    rate = ops.where(is_upper, z - alpha + ops.sqrt(z), ops.minimum(alpha, ops.sqrt(alpha)))
    scale = ops.stop_gradient(1 / rate)
    t = scale * cast(_NODES, dtype_of(z))
    s = ops.where(is_upper, ops.minimum(t, 20.0), -t)
    terms = (s + log - _digamma(alpha)) * ops.exp(alpha * s - z * ops.expm1(s))
    terms = ops.where(is_upper, terms, -terms) * scale * cast(_WEIGHTS, dtype_of(z))
    return None, dy * ops.sum(terms, axis=-1)


def _digamma(x: Tensor) -> Tensor:
    """By its asymptotic series at x + 12. `keras.ops` has none."""
    far = x + 12
    r = 1 / (far * far)
    series = ops.log(far) - 0.5 / far - r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240)))
    return series - sum(1 / (x + k) for k in range(12))
