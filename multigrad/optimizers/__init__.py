"""Ready-made flat optimizers. Each serves plain `fit`, `minimize` and `fit_full_batch`."""

from multigrad.optimizers.ready_made import BFGS, LBFGS, Ellipsoid, RAlgorithm, SSBroyden
from multigrad.optimizers.result import Result

__all__ = ["BFGS", "LBFGS", "Ellipsoid", "RAlgorithm", "Result", "SSBroyden"]
