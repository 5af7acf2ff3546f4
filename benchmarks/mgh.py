"""Counts the problems of Moré, Garbow and Hillstrom that each solver solves, beside SciPy's.

Each is run in float64 from 1, 10 and 100 times its start, if the sum of squares is finite there.
multigrad has its defaults. SciPy has exact derivatives, tight tolerances and a far higher limit.

- A run has *solved* its problem if it ends on a minimum that the paper lists, to four digits.
- A success is *false* if another solver, started where it ended, lowers the sum by over 1%.

In both, sums within 1e-12 count as equal. `--runs` also lists each run that went wrong.
"""

import collections
import functools
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import multigrad as mg
import numpy as np
from harness import BACKEND
from keras import ops
from mgh_problems import PROBLEMS
from scipy import optimize

NOTHING = 1e-12
LIMIT = 10_000
CHECKERS = ["least_squares", "SciPy trf", "SciPy lm", "SciPy BFGS"]


class Problem(NamedTuple):
    """The residuals as a function of a tensor. For SciPy, they and their Jacobian in NumPy."""

    residuals: Callable
    values: Callable
    jacobian: Callable

    def loss(self, x):
        return float(np.sum(self.values(x) ** 2))

    def gradient(self, x):
        return 2 * self.values(x) @ self.jacobian(x)


def in_numpy(function):
    compiled = function if BACKEND == "torch" else mg.jit(function)
    return lambda x: np.array(ops.convert_to_numpy(compiled(ops.convert_to_tensor(x))))


def least_squares(problem, start):
    return mg.least_squares(problem.residuals, start)


def minimize(optimizer, problem, start):
    return mg.minimize(lambda x: ops.sum(problem.residuals(x) ** 2), start, optimizer())


def scipy_least_squares(method, problem, start):
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": LIMIT}
    return optimize.least_squares(problem.values, start, problem.jacobian, method=method, **tight)


def scipy_minimize(method, problem, start):
    options = {"gtol": 1e-9, "maxiter": LIMIT} | ({"ftol": 1e-15} if method == "L-BFGS-B" else {})
    return optimize.minimize(problem.loss, start, (), method, problem.gradient, options=options)


SOLVERS = {
    "least_squares": least_squares,
    "SciPy trf": functools.partial(scipy_least_squares, "trf"),
    "SciPy lm": functools.partial(scipy_least_squares, "lm"),
    "LBFGS": functools.partial(minimize, mg.optimizers.LBFGS),
    "BFGS": functools.partial(minimize, mg.optimizers.BFGS),
    "SSBroyden": functools.partial(minimize, mg.optimizers.SSBroyden),
    "SciPy L-BFGS-B": functools.partial(scipy_minimize, "L-BFGS-B"),
    "SciPy BFGS": functools.partial(scipy_minimize, "BFGS"),
}


class Outcome(NamedTuple):
    is_solved: bool
    is_success: bool
    is_false: bool
    evaluations: int


def runs():
    for name, (residuals, start, minima) in PROBLEMS.items():
        problem = Problem(residuals, in_numpy(residuals), in_numpy(mg.jacobian(residuals)))
        for factor in (1, 10, 100):
            # As in the paper, a start of zeros moves to the factor itself.
            x = factor * start if start.any() or factor == 1 else start + factor
            if np.isfinite(problem.loss(x)):
                yield f"{name} × {factor}", problem, x, minima


def attempt(solver, title, problem, start, minima):
    result = SOLVERS[solver](problem, start)
    lowest = loss = problem.loss(result.x)
    if result.success and loss > NOTHING:
        others = [SOLVERS[other](problem, result.x) for other in CHECKERS if other != solver]
        lowest = np.nanmin([loss, *(problem.loss(each.x) for each in others)])
    is_solved = any(abs(loss - each) <= 1e-4 * each + NOTHING for each in minima)
    outcome = Outcome(is_solved, result.success, lowest < 0.99 * loss - NOTHING, result.nfev)
    if "--runs" in sys.argv and (outcome.is_false or not (is_solved and result.success)):
        lowered = f", lowered to {lowest:.6g}" * int(outcome.is_false)
        print(f"{solver:<16}{title:<28}{loss:.6g}{lowered}. {result.message:.70}", flush=True)
    return outcome


def main():
    mg.use_float64()
    warnings.simplefilter("ignore", RuntimeWarning)  # Trial points overflow.
    outcomes = collections.defaultdict(list)
    for run in runs():
        for solver in SOLVERS:
            outcomes[solver].append(attempt(solver, *run))
    for solver, rows in outcomes.items():
        solved, success, false, evaluations = np.array(rows, int).T
        print(
            f"{BACKEND:<11}{solver:<16}solved {solved.sum():3} of {len(rows)} "
            f"({(solved & success).sum():3} claimed), false successes {false.sum():2}, "
            f"median evaluations {np.median(evaluations):g}",
            flush=True,
        )


if __name__ == "__main__":
    main()
