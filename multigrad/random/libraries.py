"""The libraries that a draw can be computed in. Each answers to the names of `keras.ops`.

Besides `keras.ops`, there is NumPy, which is quicker than an eager engine on a CPU, and the backend of a
data pipeline: Keras runs a preprocessing layer in `tf.data` on TensorFlow, whatever the active one.
"""

from typing import Any, TypeAlias

import numpy as np
from scipy import special

Library: TypeAlias = Any


class _NumPy:
    cast = convert_to_tensor = staticmethod(np.asarray)
    erfinv, sigmoid = special.erfinv, special.expit

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def argsort(self, x: np.ndarray) -> np.ndarray:
        return np.argsort(x, kind="stable")

    def clip(self, x: np.ndarray, low: Any, high: Any) -> np.ndarray:
        """In place, as a draw clips only arrays that it has just made."""
        return np.clip(x, low, high, out=x if np.ndim(x) else None)

    def stop_gradient(self, x: np.ndarray) -> np.ndarray:
        return x


NUMPY: Library = _NumPy()


class BackendLibrary:
    """The functions of one of Keras's backends, which keeps them in several modules."""

    def __init__(self, modules: Any) -> None:
        self.modules = modules

    def __getattr__(self, name: str) -> Any:
        parts = (getattr(self.modules, each) for each in ("core", "numpy", "math", "nn"))
        return next(getattr(part, name) for part in parts if hasattr(part, name))
