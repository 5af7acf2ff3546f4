"""JAX as the author of foreign code."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from multigrad.extend import Flat, Guest, ResultSpec, Tensor, Traits, Unfit

from multigrad_jax.custom_gradients import checking_transposes
from multigrad_jax.versions import enable_x64

_ALIGNMENT = 16  # In bytes. XLA on a GPU takes no buffer that starts elsewhere.
_WIDE = (np.dtype("float64"), np.dtype("complex128"))
_NEED_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class JaxGuest(Guest):
    name = "jax"

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def trace(self, function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
        with width_for(inputs):
            shapes = [jax.ShapeDtypeStruct(x.shape, _usable(x.dtype)) for x in inputs]
            try:
                # A new function, as JAX would not run one that it has traced before.
                results = jax.eval_shape(lambda *xs: function(*xs), *shapes)
            except jax.errors.NonConcreteBooleanIndexError:
                raise Unfit.size_from_data() from None
            except jax.errors.ConcretizationTypeError as error:
                if "size argument" not in str(error) and "`size`" not in str(error):
                    raise
                raise Unfit.size_from_data() from None
        return Traits([ResultSpec(y.shape, y.dtype.name) for y in results])

    def needs_values(self, error: Exception) -> bool:
        return isinstance(error, _NEED_VALUES)

    def plain_copies(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        values = [jax.lax.stop_gradient(x) for x in inputs]
        return None if any(isinstance(x, jax.core.Tracer) for x in values) else values

    def watch(self, function: Flat, inputs: Sequence[Tensor]) -> Traits:
        self.run_at_home(function, inputs)
        return Traits([])

    def pull_back(
        self, function: Flat, primals: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor]:
        with checking_transposes():
            pull = jax.vjp(function, *primals)[1]
        return [dx.conj() for dx in pull([dy.conj() for dy in cotangents])]

    def compile(self, function: Flat) -> Flat:
        compiled = jax.jit(function)

        def run(*inputs: Any) -> list[Tensor]:
            with width_for(inputs):
                return compiled(*map(_checked_integers, inputs))

        return run

    def from_host(self, value: Any) -> Tensor:
        if isinstance(value, np.ndarray):  # A compiled function takes it as it is.
            return value
        is_aligned = value.data_ptr() % _ALIGNMENT == 0  # Only torch hands its tensors over.
        with enable_x64(True):  # Or 64-bit values would be narrowed without a word.
            return jax.dlpack.from_dlpack(value if is_aligned else value.clone())

    def run_at_home(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        with width_for(inputs):
            return function(*inputs)


def width_for(inputs: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """64-bit floats put JAX in its 64-bit mode, in which Python's floats keep their digits too."""
    is_wide = any(np.dtype(x.dtype) in _WIDE for x in inputs)
    return enable_x64(True) if is_wide else contextlib.nullcontext()


def _usable(dtype: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.dtype(dtype))


def _checked_integers(x: Any) -> Any:
    if x.dtype.kind not in "iu" or _usable(x.dtype) == x.dtype:
        return x
    narrow = (wide := np.asarray(x)).astype(_usable(x.dtype))
    if not np.array_equal(narrow, wide):
        raise OverflowError(f"JAX code got integers beyond {narrow.dtype}. Set `JAX_ENABLE_X64=1`.")
    return narrow
