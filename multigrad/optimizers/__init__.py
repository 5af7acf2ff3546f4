"""Ready-made optimizers, for the drivers and, except `LevenbergMarquardt`, for plain `fit`."""

from multigrad.optimizers.levenberg_marquardt import LevenbergMarquardt
from multigrad.optimizers.ready_made import BFGS, LBFGS, Ellipsoid, RAlgorithm, SSBroyden
from multigrad.optimizers.result import Result
from multigrad.optimizers.sam import SAM
from multigrad.optimizers.soap import SOAP
from multigrad.optimizers.sophia import Sophia

__all__ = [
    "BFGS",
    "LBFGS",
    "SAM",
    "SOAP",
    "Ellipsoid",
    "LevenbergMarquardt",
    "RAlgorithm",
    "Result",
    "SSBroyden",
    "Sophia",
]
