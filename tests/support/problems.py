"""Test problems of Moré, Garbow and Hillstrom (1981): residuals, a start, and the known minima."""

import numpy as np
from keras import ops


def c(value):
    return ops.convert_to_tensor(np.asarray(value, "float64"), "float64")


def helical(x):
    turn = ops.arctan(x[1] / x[0]) / c(2 * np.pi) + 0.5 * ops.cast(x[0] < 0, "float64")
    return [10 * (x[2] - 10 * turn), 10 * (ops.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]]


def box(x):
    t = c(0.1 * np.arange(1, 11))
    return [ops.exp(-t * x[0]) - ops.exp(-t * x[1]) - x[2] * (ops.exp(-t) - ops.exp(-10 * t))]


def gaussian(x):
    half = [0.0009, 0.0044, 0.0175, 0.0540, 0.1295, 0.2420, 0.3521]
    t = c((8 - np.arange(1, 16)) / 2)
    return [x[0] * ops.exp(-x[1] * (t - x[2]) ** 2 / 2) - c([*half, 0.3989, *half[::-1]])]


def osborne(x):
    y = "844 908 932 936 925 908 881 850 818 784 751 718 685 658 628 603 580 558 538 522 506 490 478"
    y = np.float64((y + " 467 457 448 438 431 424 420 414 411 406").split()) / 1000
    t = c(10 * np.arange(33))
    return [c(y) - x[0] - x[1] * ops.exp(-t * x[3]) - x[2] * ops.exp(-t * x[4])]


def watson(x):
    t, j = np.arange(1, 30)[:, None] / 29, np.arange(6)
    slope, value = ops.sum(c(j * t ** (j - 1.0)) * x, 1), ops.sum(c(t**j) * x, 1)
    return [slope - value**2 - 1, x[0], x[1] - x[0] ** 2 - 1]


def wood(x):
    pairs = [10 * (x[1] - x[0] ** 2), 1 - x[0], c(90**0.5) * (x[3] - x[2] ** 2), 1 - x[2]]
    return [*pairs, c(10**0.5) * (x[1] + x[3] - 2), (x[1] - x[3]) / c(10**0.5)]


def powell_singular(x):
    squares = [(x[1] - 2 * x[2]) ** 2, c(10**0.5) * (x[0] - x[3]) ** 2]
    return [x[0] + 10 * x[1], c(5**0.5) * (x[2] - x[3]), *squares]


def freudenstein_roth(x):
    return [x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1], x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]]


def badly_scaled(x):
    return [1e4 * x[0] * x[1] - 1, ops.exp(-x[0]) + ops.exp(-x[1]) - c(1.0001)]


def penalty(x):
    return [c(1e-5**0.5) * (x - 1), ops.sum(x * x) - 0.25]


PROBLEMS = [
    (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], [0]),
    (badly_scaled, [0, 1], [0]),
    (helical, [-1, 0, 0], [0]),
    (box, [0, 10, 20], [0]),
    (powell_singular, [3, -1, 0, 1], [0]),
    (wood, [-3, -1, -3, -1], [0]),
    (freudenstein_roth, [0.5, -2], [0, 48.9842]),
    (gaussian, [0.4, 1, 0], [1.12793e-8]),
    (osborne, [0.5, 1.5, -1, 0.01, 0.02], [5.46489e-5]),
    (watson, [0] * 6, [2.28767e-3]),
    (penalty, range(1, 11), [7.08765e-5]),
]


def sum_of_squares(residuals):
    return lambda x: sum(ops.sum(part * part) for part in residuals(x))
