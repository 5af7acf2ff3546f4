"""The 35 problems of Moré, Garbow and Hillstrom, "Testing Unconstrained Optimization Software" (1981).

Each function gives the residuals, as a list of scalars and vectors. They need float64.
"""

import numpy as np
from keras import ops

PROBLEMS = {}  # By name: the residuals, the start, and the paper's minima of the sum of squares.
N = 10  # The number of unknowns, where the paper leaves it open.
GRID = np.arange(1, N + 1) / (N + 1)


def problem(start, *minima):
    def register(parts):
        def residuals(x):
            return ops.concatenate([ops.reshape(part, (-1,)) for part in parts(x)])

        PROBLEMS[parts.__name__] = residuals, np.float64(start), minima or (0,)

    return register


def data(values):
    """A tensor, from numbers or from a string of them."""
    values = values.split() if isinstance(values, str) else values
    return ops.convert_to_tensor(np.float64(values), "float64")


def up_to(count):
    return data(np.arange(1, count + 1))


def times(matrix, x):
    return ops.sum(data(matrix) * x, axis=1)


def rosenbrock_pairs(x):
    return [10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]]


def powell_quartets(x):
    a, b, c, d = (x[i::4] for i in range(4))
    return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]


@problem([-1.2, 1])
def rosenbrock(x):
    return rosenbrock_pairs(x)


@problem([0.5, -2], 0, 48.9842)
def freudenstein_roth(x):
    return [x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1], x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]]


@problem([0, 1])
def powell_badly_scaled(x):
    return [1e4 * x[0] * x[1] - 1, ops.exp(-x[0]) + ops.exp(-x[1]) - 1.0001]


@problem([1, 1])
def brown_badly_scaled(x):
    return [x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2]


@problem([1, 1])
def beale(x):
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)]


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x):
    i = up_to(10)
    return [2 + 2 * i - ops.exp(i * x[0]) - ops.exp(i * x[1])]


@problem([-1, 0, 0])
def helical_valley(x):
    turn = ops.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * ops.cast(x[0] < 0, "float64")
    return [10 * (x[2] - 10 * turn), 10 * (ops.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]]


@problem([1, 1, 1], 8.21487e-3, 17.4286)
def bard(x):
    y = data("14 18 22 25 29 32 35 39 37 58 73 96 134 210 439") / 100
    u = up_to(15)
    return [y - x[0] - u / ((16 - u) * x[1] + ops.minimum(u, 16 - u) * x[2])]


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x):
    y = data("9 44 175 540 1295 2420 3521 3989 3521 2420 1295 540 175 44 9") / 1e4
    return [x[0] * ops.exp(-x[1] * ((8 - up_to(15)) / 2 - x[2]) ** 2 / 2) - y]


@problem([0.02, 4000, 250], 87.9458)
def meyer(x):
    y = "34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872"
    return [x[0] * ops.exp(x[1] / (45 + 5 * up_to(16) + x[2])) - data(y)]


@problem([5, 2.5, 0.15])
def gulf(x):
    t = np.arange(1, 100) / 100
    y = data(25 + (-50 * np.log(t)) ** (2 / 3))
    return [ops.exp(-(ops.abs(y - x[1]) ** x[2]) / x[0]) - data(t)]


@problem([0, 10, 20])
def box(x):
    t = up_to(10) / 10
    return [ops.exp(-t * x[0]) - ops.exp(-t * x[1]) - x[2] * (ops.exp(-t) - ops.exp(-10 * t))]


@problem([3, -1, 0, 1])
def powell_singular(x):
    return powell_quartets(x)


@problem([-3, -1, -3, -1])
def wood(x):
    pairs = [10 * (x[1] - x[0] ** 2), 1 - x[0], 90**0.5 * (x[3] - x[2] ** 2), 1 - x[2]]
    return [*pairs, 10**0.5 * (x[1] + x[3] - 2), (x[1] - x[3]) / 10**0.5]


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4, 1.02734e-3)
def kowalik_osborne(x):
    y = data("1957 1947 1735 1600 844 627 456 342 323 235 246") / 1e4
    u = data("4 2 1 0.5 0.25 0.167 0.125 0.1 0.0833 0.0714 0.0625")
    return [y - x[0] * u * (u + x[1]) / (u * (u + x[2]) + x[3])]


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x):
    t = up_to(20) / 5
    return [(x[0] + t * x[1] - ops.exp(t)) ** 2 + (x[2] + x[3] * ops.sin(t) - ops.cos(t)) ** 2]


@problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(x):
    y = """844 908 932 936 925 908 881 850 818 784 751 718 685 658 628 603 580 558 538 522 506 490
        478 467 457 448 438 431 424 420 414 411 406"""
    t = 10 * (up_to(33) - 1)
    return [data(y) / 1000 - x[0] - x[1] * ops.exp(-t * x[3]) - x[2] * ops.exp(-t * x[4])]


@problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs(x):
    t = up_to(13) / 10
    y = ops.exp(-t) - 5 * ops.exp(-10 * t) + 3 * ops.exp(-4 * t)
    return [x[2] * ops.exp(-t * x[0]) - x[3] * ops.exp(-t * x[1]) + x[5] * ops.exp(-t * x[4]) - y]


@problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x):
    y = """1366 1191 1112 1013 991 885 831 847 786 725 746 679 608 655 616 606 602 626 651 724 649
        649 694 644 624 661 612 558 533 495 500 423 395 375 372 391 396 405 428 429 523 562 607 653
        672 708 633 668 645 632 591 559 597 625 739 710 729 720 636 581 428 292 162 98 54"""
    t = (up_to(65) - 1) / 10
    peaks = sum(x[i] * ops.exp(-((t - x[i + 7]) ** 2) * x[i + 4]) for i in (1, 2, 3))
    return [data(y) / 1000 - x[0] * ops.exp(-t * x[4]) - peaks]


@problem([0] * 9, 1.39976e-6)
def watson(x):
    t, j = np.arange(1, 30)[:, None] / 29, np.arange(9)
    return [times(j * t ** (j - 1.0), x) - times(t**j, x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1]


@problem([-1.2, 1] * 5)
def extended_rosenbrock(x):
    return rosenbrock_pairs(x)


@problem([3, -1, 0, 1] * 3)
def extended_powell(x):
    return powell_quartets(x)


@problem(np.arange(1, N + 1), 7.08765e-5)
def penalty_1(x):
    return [1e-5**0.5 * (x - 1), ops.sum(x * x) - 0.25]


@problem([0.5] * N, 2.93660e-4)
def penalty_2(x):
    e, y = ops.exp(x / 10), ops.exp(up_to(N) / 10)
    small = [e[1:] + e[:-1] - y[1:] - y[:-1], e[1:] - float(np.exp(-0.1))]
    last = ops.sum((N + 1 - up_to(N)) * x * x) - 1
    return [x[0] - 0.2, *(1e-5**0.5 * each for each in small), last]


@problem(1 - np.arange(1, N + 1) / N)
def variably_dimensioned(x):
    total = ops.sum(up_to(N) * (x - 1))
    return [x - 1, total, total**2]


@problem([1 / N] * N)
def trigonometric(x):
    return [N - ops.sum(ops.cos(x)) + up_to(N) * (1 - ops.cos(x)) - ops.sin(x)]


@problem([0.5] * N, 0, 1)
def brown_almost_linear(x):
    return [x[:-1] + ops.sum(x) - (N + 1), ops.prod(x) - 1]


@problem(GRID * (GRID - 1))
def boundary_value(x):
    second = 2 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1)
    return [times(second, x) + (x + data(GRID) + 1) ** 3 / (2 * (N + 1) ** 2)]


@problem(GRID * (GRID - 1))
def integral_equation(x):
    green = np.minimum.outer(GRID, GRID) * (1 - np.maximum.outer(GRID, GRID))
    return [x + times(green, (x + data(GRID) + 1) ** 3) / (2 * (N + 1))]


@problem([-1] * N)
def broyden_tridiagonal(x):
    return [(3 - 2 * x) * x - times(np.eye(N, k=-1) + 2 * np.eye(N, k=1), x) + 1]


@problem([-1] * N)
def broyden_banded(x):
    band = sum(np.eye(N, k=k) for k in (-5, -4, -3, -2, -1, 1))
    return [x * (2 + 5 * x * x) + 1 - times(band, x * (1 + x))]


@problem([1] * N, 20 - N)
def linear_full_rank(x):
    return [times(np.eye(20, N) - 2 / 20, x) - 1]


@problem([1] * N, 20 * 19 / (2 * 41))
def linear_rank_1(x):
    return [up_to(20) * ops.sum(up_to(N) * x) - 1]


@problem([1] * N, (20**2 + 3 * 20 - 6) / (2 * 37))
def linear_rank_1_with_zeros(x):
    return [data([*range(19), 0]) * ops.sum((up_to(N) * x)[1:-1]) - 1]


@problem(np.arange(1, 9) / 9, 3.51687e-3)
def chebyquad(x):
    values = [ops.ones_like(x), 2 * x - 1]
    while len(values) <= 8:
        values.append(2 * values[1] * values[-1] - values[-2])
    return [ops.sum(values[i]) / 8 + (0 if i % 2 else 1 / (i * i - 1)) for i in range(1, 9)]
