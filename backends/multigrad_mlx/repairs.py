"""What `multigrad.portable` needs to know about MLX."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from multigrad_mlx.hooks import OPERATORS

_RIGHT_IN_KERAS = """
image.perspective_transform image.resize image.sobel_edges linalg.cholesky_inverse linalg.det
nn.dot_product_attention nn.gelu nn.hard_sigmoid nn.hard_tanh nn.one_hot nn.selu nn.sparse_sigmoid
numpy.absolute numpy.hypot numpy.ldexp numpy.nanmedian numpy.nanpercentile numpy.nonzero
numpy.percentile numpy.ravel
"""
RIGHT_IN_KERAS = _RIGHT_IN_KERAS.split()


def _counting(name: str) -> Callable[..., Any]:
    def edit(self: Any, *args: Any) -> Any:
        result = getattr(mx.array, name)(self, *args)
        self._version += result is None or result is self  # In compiled code, `+=` makes a new one.
        return result

    return edit


_EDITS = ("__setitem__", *(f"__i{name}__" for name in OPERATORS))
Versioned = type("array", (mx.array,), {"_version": 0} | {x: _counting(x) for x in _EDITS})
"""An array that counts its edits in place. Results are plain arrays."""
