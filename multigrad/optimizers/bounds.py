"""`Bounds`, and the box that it or a model's constraints put around a flat vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests, saving
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, is_tensor
from multigrad.optimizers.methods.box import Box
from multigrad.optimizers.packing import Packing


@keras.saving.register_keras_serializable("multigrad")
class Bounds(keras.constraints.Constraint):
    """Keeps values between `lower` and `upper`. Pass it as a driver's `bounds=`, or as a Keras constraint.

    `LBFGS` and `LevenbergMarquardt` plan their steps within the bounds, and Keras's optimizers are clipped
    to them. `BFGS` and `SSBroyden` refuse bounds, as do `RAlgorithm` and `Ellipsoid` in a driver. A driver's
    stopping test ignores the gradient entries that a bound holds back. Where the slope is infinite on a
    bound, a start on it is refused, and `least_squares` stays just inside it.

    Args:
        lower: A number, `None` for no bound, or an array that broadcasts to the values. For a nest of
            values, it may be a nest of those. For a list of arrays, give one number, or a list with one
            bound for each.
        upper: Likewise.

    Examples:
        >>> result = mg.minimize(lambda x: ops.sum((x - 3) ** 2), ops.zeros(2), bounds=mg.Bounds(0, [1, 5]))
        >>> result.x.round(4).tolist()
        [1.0, 3.0]
    """

    def __init__(self, lower: Any = None, upper: Any = None) -> None:
        self.lower, self.upper = _on_host(lower, "lower"), _on_host(upper, "upper")
        try:
            low, high = _array(self.lower, -np.inf), _array(self.upper, np.inf)
        except ValueError:
            return  # Nests can be compared only once the values are known.
        if low.shape == high.shape or not (low.ndim and high.ndim):
            _require_order(low, high, "")

    def __call__(self, w: Tensor) -> Tensor:
        w = plugin().as_tensor(w)
        lower, upper = _for_values(self.lower, self.upper, w.shape, dtype_of(w), "the weight")
        return ops.minimum(ops.maximum(w, cast(lower, dtype_of(w))), cast(upper, dtype_of(w)))

    def __repr__(self) -> str:
        return f"Bounds({self.lower!r}, {self.upper!r})"

    def get_config(self) -> dict[str, Any]:
        sides = {name: saving.encode(getattr(self, name), "A bound") for name in ("lower", "upper")}
        return saving.versioned(sides)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Bounds":
        config = saving.unversioned(config)
        sides = [saving.entry(config, name, object, "Bounds") for name in ("lower", "upper")]
        return cls(*saving.decode(sides, "A bound"))


def box_of_bounds(bounds: Any, structure: nests.Structure, packing: Packing) -> Box | None:
    """Returns the box that a driver's `bounds` put around the packed nest `x0`, if any."""
    if bounds is None:
        return None
    if not isinstance(bounds, Bounds):
        raise TypeError(
            f"`bounds` must be a `multigrad.Bounds(lower, upper)`, not {bounds!r:.60}. Plain pairs are "
            "refused, since SciPy reads them in two ways."
        )
    are_numbers = not any(packing.shapes)
    sides = [_per_leaf(side, structure, are_numbers) for side in (bounds.lower, bounds.upper)]
    return _joined(list(zip(*sides, strict=True)), packing, nests.paths(structure, "x0"))


def is_box(constraint: Any) -> bool:
    """Whether the constraint only sets bounds. A subclass of `NonNeg` may do anything else."""
    return isinstance(constraint, Bounds) or type(constraint) is keras.constraints.NonNeg


def box_of_weights(weights: Sequence[keras.Variable]) -> Box | None:
    """Returns the box that the weights' `Bounds` and `NonNeg` constraints set. Others are ignored."""

    def sides(constraint: Any) -> tuple[Any, Any]:
        if isinstance(constraint, Bounds):
            return constraint.lower, constraint.upper
        return (0 if is_box(constraint) else None), None

    if not any(is_box(weight.constraint) for weight in weights):
        return None
    paths = [f"the weight {weight.path!r}" for weight in weights]
    return _joined([sides(weight.constraint) for weight in weights], Packing(weights), paths)


def _joined(sides: Sequence[tuple[Any, Any]], packing: Packing, paths: Sequence[str]) -> Box | None:
    parts = [
        [np.broadcast_to(side, shape) for side in _for_values(*pair, shape, dtype, path)]
        for pair, shape, dtype, path in zip(
            sides, packing.shapes, packing.dtypes, paths, strict=True
        )
    ]
    lower, upper = (packing.join(side) for side in zip(*parts, strict=True))
    return Box(lower, upper) if np.isfinite([lower, upper]).any() else None


def _per_leaf(bound: Any, structure: nests.Structure, are_numbers: bool) -> list[Any]:
    if structure in (None, nests.LEAF) or not (
        isinstance(bound, (list, tuple, Mapping)) or np.ndim(bound)
    ):
        return [bound] * nests.size(structure)
    kind, keys, children = structure
    if isinstance(bound, np.ndarray) and kind is not dict and not are_numbers:
        raise ValueError(
            f"`bounds` has an array of shape {bound.shape} for a list of values, which could mean one entry "
            "for each value, or the whole array for each. Give a list with one bound for each value."
        )
    if kind is dict and isinstance(bound, Mapping) and set(bound) <= set(keys):
        bound = [bound.get(key) for key in keys]
    elif kind is dict or isinstance(bound, Mapping) or len(bound) != len(children):
        shown = nests.unflatten(structure, ["…"] * nests.size(structure))
        raise ValueError(
            f"`bounds` has {bound!r:.80} for {shown!r:.80}. Give one number, or such a nest."
        )
    return [
        each for pair in zip(bound, children, strict=True) for each in _per_leaf(*pair, are_numbers)
    ]


def _for_values(
    lower: Any, upper: Any, shape: Sequence[int], dtype: str, path: str
) -> tuple[np.ndarray, np.ndarray]:
    """Checks the bounds against a shape, and rounds them inwards to the dtype, so no value lies outside."""
    low, high = _array(lower, -np.inf), _array(upper, np.inf)
    for side in (low, high):
        sizes = zip(side.shape[::-1], tuple(shape)[::-1], strict=False)
        if side.ndim > len(shape) or not all(own in (1, size) for own, size in sizes):
            raise ValueError(
                f"A bound has shape {side.shape}, and {path} has shape {tuple(shape)}."
            )
    _require_order(low, high, f" of {path}")
    with np.errstate(over="ignore"):
        near_low, near_high = low.astype(dtype), high.astype(dtype)
    up, down = np.array(np.inf, dtype), np.array(-np.inf, dtype)
    inner_low = np.where(near_low < low, np.nextafter(near_low, up), near_low)
    inner_high = np.where(near_high > high, np.nextafter(near_high, down), near_high)
    is_empty = inner_low > inner_high  # Equal bounds pin a value, to the nearest one there is.
    return np.where(is_empty, near_low, inner_low), np.where(is_empty, near_low, inner_high)


def _array(bound: Any, default: float) -> np.ndarray:
    def filled(part: Any) -> Any:
        is_list = isinstance(part, (list, tuple))
        return list(map(filled, part)) if is_list else default if part is None else part

    try:
        return np.array(filled(bound), np.float64)
    except (TypeError, ValueError):
        raise ValueError(
            f"The bound {bound!r:.80} is not an array, as these values need."
        ) from None


def _require_order(lower: np.ndarray, upper: np.ndarray, whose: str) -> None:
    lower, upper = np.broadcast_arrays(lower, upper)
    if (is_crossed := (lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
        entry = np.argwhere(is_crossed)[0]
        place = f" at {entry.tolist()}" if entry.size else ""
        raise ValueError(
            f"The bounds{whose} are crossed{place}: no value lies between `lower`, {lower[(*entry,)]}, "
            f"and `upper`, {upper[(*entry,)]}. `Bounds` takes all the lower ones first."
        )


def _on_host(bound: Any, name: str) -> Any:
    def convert(leaf: Any) -> Any:
        array = np.array(ops.convert_to_numpy(leaf) if is_tensor(leaf) else leaf)
        if array.dtype.kind not in "iuf" or np.isnan(array).any():
            raise ValueError(
                f"Bounds' `{name}` holds {leaf!r:.60}. Pass numbers, or None for no bound."
            )
        return array if array.ndim else array.item()

    return nests.map_leaves(convert, bound)
