"""What a plain function is minimized over: a nest of real or complex values, seen as one real vector."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    HALF,
    as_pairs,
    as_tensors,
    dtype_of,
    from_pairs,
    is_complex,
    is_differentiable,
    narrows_64_bits,
    real_dtype,
)
from multigrad.optimizers.bounds import box_of_bounds
from multigrad.optimizers.methods.box import inside
from multigrad.optimizers.packing import Packing


class Unknowns:
    """A complex entry takes two places, for its real and its imaginary part."""

    def __init__(self, x0: Any, bounds: Any, driver: str) -> None:
        leaves, self.structure = nests.flatten(x0)
        paths = nests.paths(self.structure, "x0")
        parts = as_tensors(leaves, lambda index: f"{driver}'s {paths[index]}")
        self.dtypes = [dtype_of(part) for part in parts]
        if not parts or not all(map(is_differentiable, self.dtypes)):
            raise TypeError(f"{driver}'s `x0` must hold floats, and is {nests.outline_of(x0)}.")
        wide = (real_dtype(str(getattr(leaf, "dtype", ""))) == "float64" for leaf in leaves)
        if any(wide) and narrows_64_bits():
            warnings.warn(
                f"{driver}'s `x0` has 64-bit floats, but this backend narrows them to 32 bits. First call "
                "`keras.config.set_x64_mode('explicit_x64')`, or pass float32.",
                stacklevel=3,
            )
        parts = list(map(ops.stop_gradient, parts))  # The minimum doesn't move with the start.
        reals = [as_pairs(part) if is_complex(dtype_of(part)) else part for part in parts]
        self.packing = Packing(reals)
        if bounds is not None and any(map(is_complex, self.dtypes)):
            raise TypeError(f"{driver} can't put `bounds` on a complex `x0`. Use real values.")
        self.box = box_of_bounds(bounds, self.structure, self.packing)
        self.start = inside(self.box, np.array(ops.convert_to_numpy(self.packing.join(reals))))

    def tensors(self, vector: Tensor) -> Any:
        pairs = zip(self.packing.split_and_cast(vector), self.dtypes, strict=True)
        parts = [from_pairs(part) if is_complex(dtype) else part for part, dtype in pairs]
        return nests.unflatten(self.structure, parts)

    def arrays(self, vector: np.ndarray) -> Any:
        pairs = zip(self.packing.split(vector), self.dtypes, strict=True)
        parts = [
            np.asarray(part @ [1, 1j] if is_complex(dtype) else part).astype(dtype)
            for part, dtype in pairs
        ]
        return nests.unflatten(self.structure, parts)


def epsilon_for_squares(label: str, users: Mapping[str, str]) -> float:
    """That of the coarsest dtype. `users` maps each dtype to the name of something that has it."""
    for dtype in filter(users.__contains__, HALF):
        raise ValueError(
            f"{label} can't tell a minimum from rounding in half precision, and {users[dtype]} uses "
            f"{dtype}. Use float32 or float64."
        )
    return max(float(np.finfo(real_dtype(dtype)).eps) for dtype in users)
