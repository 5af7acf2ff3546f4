"""Tunes one ridge penalty per feature by the gradient of the validation error, beside a grid search.

The data are 442 diabetes patients (Efron et al., 2004), with 10 measurements and their 55 products.
A grid can search only one shared penalty: two values for each of 65 would be 2⁶⁵ fits.
"""

import argparse

import multigrad as mg
import keras
import numpy as np
from keras import ops
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import PolynomialFeatures, scale

GRID = np.linspace(-4, 3, 15)  # Logarithms of the penalty.


def thirds(seed):
    """The rows for training, validation and test. The targets have variance 1."""
    x, y = load_diabetes(return_X_y=True)
    x = scale(PolynomialFeatures(2, include_bias=False).fit_transform(x))
    parts = np.split(np.random.default_rng(seed).permutation(len(x))[1:], 3)
    return [(np.float32(x[rows]), np.float32(scale(y)[rows])) for rows in parts]


def ridge(log_penalties, x, y):
    def normal_matrix(w, x, penalties):
        return ops.matmul(ops.matmul(x, w), x) / x.shape[0] + penalties * w

    b, params = ops.matmul(y, x) / x.shape[0], (x, ops.exp(log_penalties))
    return mg.ops.linear_solve(b, params, fn=normal_matrix, symmetric=True)


@mg.jit
def error(log_penalties, train, rows):
    x, y = rows
    return ops.mean(ops.square(ops.matmul(x, ridge(log_penalties, *train)) - y))


hypergradient = mg.jit(mg.grad(error))


def by_grid(train, validation):
    candidates = [np.full(train[0].shape[1], each, "float32") for each in GRID]
    return min(candidates, key=lambda each: float(error(each, train, validation)))


def by_gradient(train, validation, steps):
    log_penalties, optimizer = (
        keras.Variable(np.zeros_like(train[0][0])),
        keras.optimizers.Adam(0.2),
    )
    for _ in range(steps):
        optimizer.apply([hypergradient(log_penalties.numpy(), train, validation)], [log_penalties])
    return log_penalties.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--splits", type=int, default=10, help="random ones, to average over")
    parser.add_argument(
        "--steps", type=int, default=10, help="many more overfit the validation rows"
    )
    args = parser.parse_args()

    errors = {"grid": [], "gradient": []}
    for seed in range(args.splits):
        train, validation, test = thirds(seed)
        found = by_grid(train, validation), by_gradient(train, validation, args.steps)
        for own, log_penalties in zip(errors.values(), found, strict=True):
            own.append([float(error(log_penalties, train, rows)) for rows in (validation, test)])
    mg.testing.record("errors", np.float32(list(errors.values())))  # For `multigrad compare`.

    print(
        f"The grid takes {len(GRID)} fits, and the gradient {args.steps}, each with one more solve."
    )
    for name, own in errors.items():
        for rows, mean in zip(("validation", "test"), np.mean(own, 0), strict=True):
            print(f"By {name}, {rows} error: {mean:.3f}")
    wins = np.less(errors["gradient"], errors["grid"])[:, 1].sum()
    print(f"The gradient has the lower test error in {wins} of {args.splits} splits.")


if __name__ == "__main__":
    main()
