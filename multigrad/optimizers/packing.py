"""Several tensors seen as one vector."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from multigrad.engine.plugin import plugin
from multigrad.engine.tensors import cast, dtype_of, refuse_narrowed_float64, widest


class Packing:
    """Where each part lies in the vector, whose dtype holds them all and is at least float32."""

    def __init__(self, parts: Sequence[Any]) -> None:
        refuse_narrowed_float64()
        self.shapes = [tuple(part.shape) for part in parts]
        self.dtypes = [dtype_of(part) for part in parts]
        self.dtype = widest(["float32", *self.dtypes])
        self.is_mixed = any(dtype != self.dtype for dtype in self.dtypes)
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.size = sum(self.sizes)
        self._bounds = list(itertools.pairwise(itertools.accumulate(self.sizes, initial=0)))

    def join(self, parts: Sequence[Any]) -> Any:
        """Returns a new vector: an array if the parts are arrays, and otherwise a tensor."""
        if all(isinstance(part, (np.ndarray, np.generic)) for part in parts):
            return np.concatenate([np.ravel(part) for part in parts], dtype=self.dtype)
        return plugin().join([cast(part, self.dtype) for part in parts])

    def split(self, vector: Any) -> list[Any]:
        if not isinstance(vector, np.ndarray):
            return plugin().split(vector, self.shapes)
        pairs = zip(self._bounds, self.shapes, strict=True)
        return [vector[start:stop].reshape(shape) for (start, stop), shape in pairs]

    def split_and_cast(self, vector: Any) -> list[Any]:
        parts = self.split(cast(vector, self.dtype))
        return list(map(cast, parts, self.dtypes)) if self.is_mixed else parts

    def arrays(self, vector: np.ndarray) -> list[np.ndarray]:
        """New arrays, of the parts' shapes and dtypes."""
        return [
            part.astype(dtype) for part, dtype in zip(self.split(vector), self.dtypes, strict=True)
        ]

    def rounded(self, vector: np.ndarray) -> np.ndarray:
        """The vector as it would come back from being stored in the parts."""
        if not self.is_mixed:
            return vector
        return self.join(self.arrays(vector))
