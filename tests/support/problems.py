"""Objectives in NumPy, on which the solvers run without an engine."""

import numpy as np
from multigrad.drivers.objective import Objective
from multigrad.drivers.solver import Limits, SquaresSolver, solver_for
from multigrad.optimizers import LBFGS
from multigrad.optimizers.methods.box import Box, inside
from multigrad.optimizers.methods.robust_losses import robust_loss
from multigrad.optimizers.packing import Packing
from scipy import optimize


class Problem(Objective):
    """`f` gives a loss, or a list of residuals. It must be analytic, unless `derivative` is given.

    The start's dtype is that of the whole problem. `seen` lists the points that were evaluated.
    """

    def __init__(self, f, start, bounds=None, derivative=None):
        x = np.array(start, getattr(start, "dtype", "float64"))
        box = bounds and Box(*(np.full(x.shape, side, x.dtype) for side in bounds))
        super().__init__(inside(box, x), Packing([x]), box, epsilon=float(np.finfo(x.dtype).eps))
        self.f, self.derivative, self.seen = f, derivative or self._complex_step, []

    def _complex_step(self, x):
        """Exact up to rounding, since nothing is subtracted."""
        h = 2.0**-40 if x.dtype == np.float32 else 2.0**-200
        shifts = np.eye(x.size, dtype=x.dtype) * (1j * h)
        return np.stack([np.hstack([*_listed(self.f(x + s))]).imag / h for s in shifts], -1)

    def value_and_grad(self, x):
        self.seen.append(x.copy())
        with np.errstate(all="ignore"):
            return float(x.dtype.type(self.f(x))), np.ravel(self.derivative(x)).astype(x.dtype)

    def residuals(self, x):
        self.seen.append(x.copy())
        return np.hstack(_listed(self.f(x))).astype(x.dtype)

    def jacobian(self, x):
        return np.array_split(np.asarray(self.derivative(x), x.dtype), 2)


def _listed(value):
    return value if isinstance(value, list) else [value]


def finish(solver):
    while solver.is_running:
        if solver.step():
            solver.judge()
    solver.store()
    return solver.result


def minimize(problem, optimizer=None, **limits):
    return finish(solver_for(optimizer or LBFGS(), problem, Limits(**limits)))


def least_squares(problem, loss="linear", f_scale=1.0, **limits):
    robust = robust_loss(loss, f_scale, lambda: np.zeros((0, 2), int))
    finish(solver := SquaresSolver(problem, Limits(**limits), robust=robust))
    solver.add_covariance()
    return solver.result


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def sum_of_squares(residuals):
    return lambda x: sum(np.sum(part * part) for part in residuals(x))


# Problems of Moré, Garbow and Hillstrom (1981).


def helical(x):
    turn = np.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0].real < 0)
    return [10 * (x[2] - 10 * turn), 10 * (np.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]]


def box(x):
    t = 0.1 * np.arange(1, 11)
    return [np.exp(-t * x[0]) - np.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))]


def gaussian(x):
    half = [0.0009, 0.0044, 0.0175, 0.0540, 0.1295, 0.2420, 0.3521]
    t = (8 - np.arange(1, 16)) / 2
    return [x[0] * np.exp(-x[1] * (t - x[2]) ** 2 / 2) - np.array([*half, 0.3989, *half[::-1]])]


def osborne(x):
    y = "844 908 932 936 925 908 881 850 818 784 751 718 685 658 628 603 580 558 538 522 506 490 478"
    y = np.float64((y + " 467 457 448 438 431 424 420 414 411 406").split()) / 1000
    t = 10 * np.arange(33)
    return [y - x[0] - x[1] * np.exp(-t * x[3]) - x[2] * np.exp(-t * x[4])]


def watson(x):
    t, j = np.arange(1, 30)[:, None] / 29, np.arange(6)
    slope, value = np.sum(j * t ** (j - 1.0) * x, 1), np.sum(t**j * x, 1)
    return [slope - value**2 - 1, x[0], x[1] - x[0] ** 2 - 1]


def wood(x):
    pairs = [10 * (x[1] - x[0] ** 2), 1 - x[0], 90**0.5 * (x[3] - x[2] ** 2), 1 - x[2]]
    return [*pairs, 10**0.5 * (x[1] + x[3] - 2), (x[1] - x[3]) / 10**0.5]


def powell_singular(x):
    squares = [(x[1] - 2 * x[2]) ** 2, 10**0.5 * (x[0] - x[3]) ** 2]
    return [x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), *squares]


def freudenstein_roth(x):
    return [x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1], x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]]


def badly_scaled(x):
    return [1e4 * x[0] * x[1] - 1, np.exp(-x[0]) + np.exp(-x[1]) - 1.0001]


def penalty(x):
    return [1e-5**0.5 * (x - 1), np.sum(x * x) - 0.25]


def meyer(x):
    y = "34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872"
    return [x[0] * np.exp(x[1] / (45 + 5 * np.arange(1, 17) + x[2])) - np.float64(y.split())]


def biggs(x):
    t = 0.1 * np.arange(1, 14)
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return [x[2] * np.exp(-t * x[0]) - x[3] * np.exp(-t * x[1]) + x[5] * np.exp(-t * x[4]) - y]


def chebyquad(x):
    values = np.polynomial.chebyshev.chebvander(2 * x - 1, 8).mean(0)[1:]
    return [values + [0 if i % 2 else 1 / (i * i - 1) for i in range(1, 9)]]


# Each has its residuals, its start, and its known minima.
CLASSICS = {
    "rosenbrock": (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], [0]),
    "badly scaled": (badly_scaled, [0, 1], [0]),
    "helical": (helical, [-1, 0, 0], [0]),
    "box": (box, [0, 10, 20], [0]),
    "powell": (powell_singular, [3, -1, 0, 1], [0]),
    "wood": (wood, [-3, -1, -3, -1], [0]),
    "freudenstein and roth": (freudenstein_roth, [0.5, -2], [0, 48.9842]),
    "gaussian": (gaussian, [0.4, 1, 0], [1.12793e-8]),
    "osborne": (osborne, [0.5, 1.5, -1, 0.01, 0.02], [5.46489e-5]),
    "watson": (watson, [0] * 6, [2.28767e-3]),
    "meyer": (meyer, [0.02, 4000, 250], [87.9458]),
    "penalty": (penalty, range(1, 11), [7.08765e-5]),
}

# A noisy decay, for curve fits.
T = np.linspace(0, 4, 30)
MEASURED = 3 * np.exp(-0.8 * T) + 0.5 + np.random.default_rng(0).normal(0, 0.02, 30)


def curve_fit(**settings):
    """SciPy's (a, k, b) for a·exp(−kT) + b, and their covariance."""

    def curve(t, a, k, b):
        return a * np.exp(-k * t) + b

    return optimize.curve_fit(curve, T, MEASURED, [1, 1, 0], xtol=1e-14, ftol=1e-14, **settings)


# The same, with outliers.
SPOILED = MEASURED + np.bincount([2, 11, 12, 25], [3, -2, 4, 1.5], 30)
ROBUST_LOSSES = ["soft_l1", "huber", "cauchy"]


def robust_fit(loss, f_scale, **settings):
    """SciPy's result for that curve."""

    def residuals(p):
        return p[0] * np.exp(-p[1] * T) + p[2] - SPOILED

    settings |= {"loss": loss, "f_scale": f_scale, "xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}
    return optimize.least_squares(residuals, [1, 1, 0.1], "cs", **settings)
