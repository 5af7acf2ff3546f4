"""Turns what users pass into tensors, by the same rules on every engine."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from multigrad.base.errors import RefusedType, RefusedValue
from multigrad.base.keras_internals import BACKEND_OPS
from multigrad.base.versions import X64_REMEDY, keeps_64_bits
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor

Shape = tuple[Any, ...]
HALF = ("float16", "bfloat16")
_HALF_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_PARTS = {"complex64": "float32", "complex128": "float64"}
_NARROWED = {"float64": "float32", "int64": "int32"}
_HOST_VALUES = (bool, int, float, complex, np.ndarray, np.generic)
form_of = operator.attrgetter("shape", "dtype")  # In the engine's own types, which is quicker.
_dtype_names: dict[Any, str] = {}
_numpy_dtype_names: dict[
    Any, str
] = {}  # torch 2.11 can't compile a look into a dict with such keys.


def dtype_of(tensor: Tensor) -> str:
    """A cached `ops.dtype`, for the hot path."""
    names = _numpy_dtype_names if isinstance(dtype := tensor.dtype, np.dtype) else _dtype_names
    if (name := names.get(dtype)) is None:
        name = names[dtype] = keras.backend.standardize_dtype(dtype)
    return name


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def is_differentiable(dtype: str) -> bool:
    return "float" in dtype or dtype.startswith("complex")


def real_dtype(dtype: str) -> str:
    """The dtype of the real part."""
    return _PARTS.get(dtype, dtype)


def complex_dtype(dtype: str) -> str:
    """The complex dtype that holds such floats."""
    return "complex128" if real_dtype(dtype) == "float64" else "complex64"


def as_pairs(z: Tensor) -> Tensor:
    """Complex values as (real, imaginary) along a new last axis."""
    return ops.stack([ops.real(z), ops.imag(z)], axis=-1)


def from_pairs(pairs: Tensor) -> Tensor:
    """The inverse of `as_pairs`. Keras's `view_as_complex` would narrow float64."""
    both = ops.cast(pairs, complex_dtype(dtype_of(pairs)))
    return both[..., 0] + both[..., 1] * 1j


def is_tensor(value: Any) -> bool:
    return isinstance(value, keras.Variable) or ops.is_tensor(value)


def are_tensors(values: Sequence[Any]) -> bool:
    """Whether all are plain tensors, which need no conversion."""
    return all(map(isinstance, values, [plugin().tensor_type] * len(values)))


def as_tensors(leaves: Sequence[Any], describe: Callable[[int], str]) -> list[Tensor]:
    """Converts leaves. Python and NumPy numbers take the precision of the tensors among them.

    `describe(i)` names leaf `i` if it is not numeric.
    """
    if are_tensors(leaves):
        return list(leaves)
    as_tensor = plugin().as_tensor
    for leaf in leaves:
        if isinstance(leaf, keras.Variable) and leaf.trainable:
            refuse_complex_weight(leaf)
    tensors = [as_tensor(leaf) if is_tensor(leaf) else None for leaf in leaves]
    if not [tensor for tensor in tensors if tensor is None]:
        return tensors
    dtypes = [ops.dtype(tensor) for tensor in tensors if tensor is not None]
    floats = [real_dtype(dtype) for dtype in dtypes if is_differentiable(dtype)]
    shared = widest(floats) if floats else None
    for index, leaf in enumerate(leaves):
        if tensors[index] is not None:
            continue
        if not isinstance(leaf, _HOST_VALUES) or np.asarray(leaf).dtype.kind in "OSUMm":
            raise TypeError(
                f"{describe(index)} is {leaf!r:.60}, but must be a tensor, a variable, an array, "
                "a number, None or a nest of them. An op takes anything else as an option, after `*`."
            )
        floating = isinstance(leaf, float) or is_float(str(getattr(leaf, "dtype", "")))
        if np.iscomplexobj(leaf):
            precision = shared or dtype_of(_as_in_keras(leaf.real, describe, index))
            tensors[index] = cast(leaf, complex_dtype(precision))
        elif floating and shared:
            tensors[index] = cast(leaf, shared)
        else:
            tensors[index] = _as_in_keras(leaf, describe, index)
    return tensors


def refuse_complex_weight(weight: keras.Variable) -> None:
    if is_complex(weight.dtype):
        raise RefusedType.of(
            "derivative",
            f"The weight {weight.path!r} is {weight.dtype}, and Keras's optimizers update complex "
            "weights differently on each backend. Keep it as pairs of floats, and join them with "
            "`keras.ops.view_as_complex`.",
        )


def require_complex_support(dtype: str, who: str) -> None:
    if is_complex(dtype) and not plugin().differentiates_complex:
        raise RefusedType.of(
            "derivative",
            f"{who} is {dtype}, and this backend's plugin doesn't say how it conjugates complex "
            "gradients. Use real and imaginary parts.",
        )


def _as_in_keras(value: Any, describe: Callable[[int], str], index: int) -> Tensor:
    if isinstance(value, float) and not isinstance(value, np.generic):
        return cast(value, keras.config.floatx())
    dtype = str(getattr(value, "dtype", ""))
    if dtype.endswith("64") and keeps_64_bits():
        return cast(value, dtype)
    if dtype == "int64" and not np.array_equal(value.astype("int32"), value):
        raise OverflowError(
            f"{describe(index)} has integers beyond int32, which need {X64_REMEDY}."
        )
    # Before Keras 3.16, torch would keep 64 bits here, and lose them at some later operation.
    return ops.convert_to_tensor(value, _NARROWED.get(dtype))


def narrows_64_bits() -> bool:
    """Without the x64 mode, some engines make 32-bit tensors of 64-bit arrays."""
    return not keeps_64_bits() and _narrows_by_default()


@functools.cache
def _narrows_by_default() -> bool:
    wide = ops.convert_to_tensor(np.zeros(1, "float64"))
    return ops.dtype(ops.dot(wide, wide)) != "float64"


def refuse_narrowed_float64(*dtypes: str) -> None:
    """Raises if Keras's settings, or one of these dtypes, ask for 64 bits that would be lost."""
    wanted = (keras.config.floatx(), keras.config.dtype_policy().variable_dtype, *dtypes)
    if "float64" in wanted and narrows_64_bits():
        raise RefusedValue.of(
            "precision",
            "Keras's settings, a weight or a tensor ask for float64, but this backend's ops narrow "
            f"it to float32. First call {X64_REMEDY}.",
        )


def widest(floats: Sequence[str]) -> str:
    """The float dtype that holds all the given ones."""
    if all(dtype == floats[0] for dtype in floats):
        return floats[0]
    return "float64" if "float64" in floats else "float32"


def coarsest_epsilon(dtypes: Iterable[str]) -> float:
    return max(_HALF_EPSILONS.get(each) or float(np.finfo(real_dtype(each)).eps) for each in dtypes)


def widen_half(tensor: Tensor) -> Tensor:
    """Casts half precision to float32, and leaves other dtypes alone."""
    return cast(tensor, "float32") if dtype_of(tensor) in HALF else tensor


def cast(value: Any, dtype: str) -> Tensor:
    """Returns a dense tensor of `dtype` for a tensor, a variable, an array or a number."""
    if not is_tensor(value):
        # As a scalar, a float64 can be rounded to float32 on its way in. As an array, it is not.
        is_wide = real_dtype(dtype) == "float64"
        return ops.convert_to_tensor(np.asarray(value) if is_wide else value, dtype)
    tensor = plugin().as_tensor(value)
    return tensor if dtype_of(tensor) == dtype else ops.cast(tensor, dtype)


def cast_derivative(value: Any, dtype: str) -> Tensor:
    """`cast` for a gradient or a tangent. A real value moves only along the real axis."""
    is_cut = not is_complex(dtype) and "complex" in str(getattr(value, "dtype", type(value)))
    return cast(ops.real(value) if is_cut else value, dtype)


class Spec(NamedTuple):
    """What is remembered of a tensor in place of the tensor."""

    shape: Shape  # `None` for a size known only at run time.
    dtype: str
    sizes: Shape  # With a scalar tensor for such a size, once `with_sizes` has filled it in.

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        shape = tuple(tensor.shape)
        return cls(shape, dtype_of(tensor), shape)

    @classmethod
    def at_run_time(cls, tensor: Tensor) -> "Spec":
        return cls.of(tensor)._replace(sizes=tuple(ops.shape(tensor)))

    def with_sizes(self, sizes: Iterator[Tensor]) -> "Spec":
        filled = [next(sizes) if known is None else known for known in self.shape]
        return self._replace(sizes=tuple(filled))

    def zeros(self) -> Tensor:
        return ops.zeros(self.sizes, self.dtype)


def has_unknown(shape: Shape) -> bool:
    return any(size is None for size in shape)


def may_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are equal wherever both sizes are known."""
    return len(a) == len(b) and all(
        m is None or n is None or m == n for m, n in zip(a, b, strict=True)
    )


def with_shape(tensor: Tensor, sizes: Sequence[Any], message: str) -> Tensor:
    """Returns the tensor, or fails with `message`: now, or once its sizes are known."""
    known = [None if is_tensor(size) else size for size in sizes]
    if not may_equal(tensor.shape, known):
        raise ValueError(message)
    if has_unknown((*tensor.shape, *known)):
        return plugin().ensure_shapes([tensor], [sizes], message)[0]
    return tensor


def on_keras_device(tensor: Tensor) -> Tensor:
    """Moves a tensor as each of Keras's ops would, for code that also uses operators."""
    return ops.convert_to_tensor(tensor, ops.dtype(tensor))


def to_numpy(tensor: Tensor) -> np.ndarray:
    """`ops.convert_to_numpy`, without its search for symbolic tensors."""
    return BACKEND_OPS.core.convert_to_numpy(tensor)
