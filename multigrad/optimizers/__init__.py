"""Ready-made flat optimizers. Each serves plain `fit`, `minimize` and `fit_full_batch`."""

from multigrad.optimizers.driver import Result
from multigrad.optimizers.quasi_newton import BFGS, LBFGS, SSBroyden
from multigrad.optimizers.shor import Ellipsoid, RAlgorithm

__all__ = ["BFGS", "LBFGS", "Ellipsoid", "RAlgorithm", "Result", "SSBroyden"]
