"""Ready-made flat optimizers, for the drivers and, except `LevenbergMarquardt`, for plain `fit`."""

from multigrad.optimizers.levenberg_marquardt import LevenbergMarquardt
from multigrad.optimizers.ready_made import BFGS, LBFGS, Ellipsoid, RAlgorithm, SSBroyden
from multigrad.optimizers.result import Result

__all__ = ["BFGS", "LBFGS", "Ellipsoid", "LevenbergMarquardt", "RAlgorithm", "Result", "SSBroyden"]
