"""Host calls: direct on concrete arrays, and otherwise through a primitive."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from multigrad.extend import (
    X64_REMEDY,
    ForeignFunction,
    HostFunction,
    Plugin,
    ResultSpec,
    Tensor,
    Unsupported,
    export_refusal,
    is_building,
)

from multigrad_jax.bridges import call_tensorflow
from multigrad_jax.host_primitive import call_python, checked


class JaxHostCalls(Plugin):
    def foreign_call(
        self, foreign: ForeignFunction, inputs: Sequence[Tensor], results: Sequence[ResultSpec]
    ) -> Sequence[Tensor] | None:
        is_open = any(jax.export.is_symbolic_dim(size) for x in inputs for size in x.shape)
        if is_open or (any(isinstance(x, jax.core.Tracer) for x in inputs) and self.frozen_file()):
            raise Unsupported.of("export", export_refusal(foreign.label))
        return (
            call_tensorflow(foreign, inputs, results)
            if foreign.guest.name == "tensorflow"
            else None
        )

    def check(self, failure: Tensor, messages: Sequence[str]) -> Tensor:
        return checked(failure, functools.partial(super().check, messages=messages))

    def host_call(
        self,
        label: str,
        function: HostFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        dtypes = [_available(spec.dtype) for spec in results]
        if any(
            spec.dtype in ("float64", "complex128") and spec.dtype != dtype.name
            for spec, dtype in zip(results, dtypes, strict=True)
        ):
            raise ValueError(f"{label} returns float64, which on JAX needs {X64_REMEDY}.")

        def run(arrays: Sequence[np.ndarray], compiled: bool) -> list[np.ndarray]:
            pairs = zip(function(arrays, compiled), dtypes, strict=True)
            return [_narrow(y, dtype, label) for y, dtype in pairs]

        if not is_building() and not any(isinstance(x, jax.core.Tracer) for x in inputs):
            arrays = run([np.asarray(x) for x in inputs], False)
            return [jnp.asarray(y, y.dtype) for y in arrays]

        if self.frozen_file():  # jax2onnx would name only the primitive.
            raise Unsupported.of("export", export_refusal(label))
        input_dtypes = [x.dtype for x in inputs]

        def callback(*words: Any) -> list[np.ndarray]:
            pairs = zip(words, input_dtypes, strict=True)
            arrays = [x.view(dtype)[..., 0] if _is_wide(dtype) else x for x, dtype in pairs]
            return [
                np.ascontiguousarray(y[..., None]).view(np.uint32) if _is_wide(y.dtype) else y
                for y in run(arrays, True)
            ]

        # A callback's arrays are narrowed even where Keras keeps 64 bits, so they travel as 32-bit words.
        words = [_as_words(x) if _is_wide(x.dtype) else x for x in inputs]
        shapes = [
            jax.core.ShapedArray(
                *(
                    ((*spec.shape, dtype.itemsize // 4), np.uint32)
                    if _is_wide(dtype)
                    else (spec.shape, dtype)
                )
            )
            for spec, dtype in zip(results, dtypes, strict=True)
        ]
        outputs = call_python(callback, words, shapes, export_refusal(label))
        return [
            _from_words(y, dtype) if _is_wide(dtype) else y
            for y, dtype in zip(outputs, dtypes, strict=True)
        ]


def _as_words(x: Tensor) -> Tensor:
    if x.dtype.kind == "c":
        return jnp.concatenate([_as_words(x.real), _as_words(x.imag)], axis=-1)
    return jax.lax.bitcast_convert_type(x, np.uint32)


def _from_words(words: Tensor, dtype: np.dtype) -> Tensor:
    if dtype.kind == "c":
        return jax.lax.complex(
            *[_from_words(x, np.dtype("float64")) for x in jnp.split(words, 2, -1)]
        )
    return jax.lax.bitcast_convert_type(words, dtype)


def _available(dtype: str) -> np.dtype:
    """Returns the dtype that JAX gives such values, which is narrower unless 64-bit types are on."""
    if not _is_wide(np.dtype(dtype)):
        return np.dtype(dtype)
    # JAX warns of the narrowing that this asks about.
    with warnings.catch_warnings(action="ignore"):
        return jax.eval_shape(lambda: jnp.zeros((), dtype)).dtype


def _is_wide(dtype: np.dtype) -> bool:
    return dtype.itemsize == (16 if dtype.kind == "c" else 8)


def _narrow(array: np.ndarray, dtype: np.dtype, label: str) -> np.ndarray:
    narrowed = array.astype(dtype, copy=False)
    if narrowed is not array and dtype.kind != "f" and not np.array_equal(narrowed, array):
        raise OverflowError(
            f"{label} returned integers beyond {dtype}. On JAX they need {X64_REMEDY}."
        )
    return narrowed
