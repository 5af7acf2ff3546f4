"""The direction of L-BFGS-B (Byrd, Lu, Nocedal and Zhu, 1995; Morales and Nocedal, 2011).

The model's Hessian is B = θI − WMWᵀ. The model is first minimized along the gradient, which bends
at each bound that it meets. The entries that this leaves free then take a Newton step.
"""

import numpy as np
from multigrad.optimizers.methods.box import Box


def direction_within(
    box: Box, x: np.ndarray, g: np.ndarray, steps: np.ndarray, changes: np.ndarray
) -> np.ndarray:
    """Leads from `x` to a point in the box. The rows of `steps` and `changes` are s and y, oldest first."""
    x, g, s, y = (each.astype(np.float64) for each in (x, g, steps, changes))
    sy = s @ y.T
    theta = y[-1] @ y[-1] / sy[-1, -1]
    below = np.tril(sy, -1)
    w = np.concatenate([y, theta * s]).T
    inverse_m = np.block([[-np.diag(sy.diagonal()), below.T], [below, theta * s @ s.T]])
    try:
        m = np.linalg.inv(inverse_m)
        corner = _cauchy_point(box, x, g, theta, w, m)
        free = (box.lower < corner) & (corner < box.upper)
        slope = (g + theta * (corner - x) - w @ (m @ ((corner - x) @ w)))[free]
        inner = np.linalg.solve(inverse_m - w[free].T @ w[free] / theta, slope @ w[free])
    except np.linalg.LinAlgError:
        return np.full_like(x, np.nan)  # The line search then forgets these pairs.
    newton = np.zeros_like(x)
    newton[free] = -(slope + w[free] @ inner / theta) / theta
    target = box.clip(corner + newton)
    if not g @ (target - x) < 0:  # Clipping has spoiled it, so stop at the first bound.
        target = box.move(corner, newton, min(1, box.reaches(corner, newton).min()))
    return target - x


def _cauchy_point(
    box: Box, x: np.ndarray, g: np.ndarray, theta: float, w: np.ndarray, m: np.ndarray
) -> np.ndarray:
    """The model's first minimum along the bent path. Row k of each array is for its k-th leg."""
    times = box.reaches(x, -g)
    order = np.argsort(times)[: np.count_nonzero(times < np.inf)]
    endless = times == np.inf
    starts, ends = np.append(0, times[order]), np.append(times[order], np.inf)

    def of_moving(terms: np.ndarray) -> np.ndarray:
        stacked = np.concatenate([terms[order], terms[endless].sum(0, keepdims=True)])
        return np.cumsum(stacked[::-1], axis=0)[::-1]

    moves = -g[:, None] * w
    speeds, ways = of_moving(g * g), of_moving(moves)
    stopped = np.cumsum(np.concatenate([0 * w[:1], times[order, None] * moves[order]]), axis=0)
    bent = ways @ m
    minima = (speeds + np.sum(bent * stopped, 1)) / (theta * speeds - np.sum(bent * ways, 1))
    leg = np.argmax(~(minima >= ends) | (ends == np.inf))
    return box.move(x, -g, max(starts[leg], np.nan_to_num(minima[leg], posinf=0)))
